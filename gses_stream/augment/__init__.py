"""The operators that loaders apply. The host draws their parameters; the device moves the pixels."""
