"""A GPU whose memory and stream are torch's, so that kernels and the model share one cache."""

import torch

from gses_stream.kernels.gpu import Gpu, borrowed_stream
from gses_stream.kernels.language import Array
from gses_stream.kernels.launches import Launches


class TorchGpu(Gpu):
    """Works on torch's current stream, which orders the kernels, and the reuse of their memory, with other work."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.place = torch.device("cuda", index)

    def allocate(self, size: int, zeroed: bool = False) -> Array:
        return (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=self.place)

    def run(self, launches: Launches) -> None:
        with borrowed_stream(torch.cuda.current_stream(self.index).cuda_stream):
            super().run(launches)
