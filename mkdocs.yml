site_name: gses_stream
site_dir: build/manual
use_directory_urls: false # so that the built pages open without a server
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # its fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # a git host's anchors

hooks: [tools/manual.py]
watch: [gses_stream]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [tools/manual.py]
            filters: ["!^_", "^__(call|getitem|iter|len)__$"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/detector.md
      - tutorials/restorer.md
      - tutorials/classifier.md
  - Guides:
      - guides/install.md
      - guides/convert.md
      - guides/load.md
      - guides/robust.md
      - guides/restore.md
      - guides/trainers.md
      - guides/distributed.md
      - guides/remote.md
      - guides/score.md
      - guides/debug.md
      - guides/own-step.md
  - Reference:
      - Data:
          - reference/convert.md
          - reference/formats.md
          - reference/pairs.md
          - reference/parquet.md
          - reference/inspect.md
          - reference/datasets.md
          - reference/remote.md
          - reference/shards.md
      - Loading:
          - reference/loader.md
          - reference/labels.md
          - reference/recipes.md
          - reference/classification.md
          - reference/restoration.md
          - reference/degradations.md
      - Distortions and scores:
          - reference/gses.md
          - reference/corrupt.md
          - reference/robustness.md
          - reference/models.md
      - Training:
          - reference/trainers.md
          - reference/training.md
      - Your own code:
          - reference/steps.md
          - reference/extending.md
  - API:
      - api/index.md
      - api/shards.md
      - api/loaders.md
      - api/distortions.md
      - api/operators.md
      - api/restoration.md
      - api/recipes.md
      - api/scoring.md
      - api/trainers.md
      - api/extending.md
      - api/errors.md
      - api/command-line.md
  - Results:
      - reproductions.md
      - performance.md
      - gpu.md
  - Internals: internals.md
  - Changelog: changelog.md
