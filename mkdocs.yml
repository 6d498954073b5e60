# `mkdocs serve` shows the manual as a site. A broken link or anchor fails the build.
site_name: pardec
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does
nav:
  - Home: index.md
  - Start:
      - installation.md
      - concepts.md
      - choosing.md
      - limits.md
  - Decode:
      - decoding.md
      - prompts.md
      - batching.md
      - models.md
      - sources.md
      - connections.md
  - Methods:
      - auto.md
      - strategies.md
      - speculation.md
      - unmasking.md
      - catalogue.md
  - Extend:
      - writing_a_strategy.md
      - your_model.md
      - checker.md
      - traces.md
  - Train:
      - training.md
      - draft_heads.md
      - distillation.md
      - masked_training.md
      - published_heads.md
  - Measure:
      - benchmarks.md
      - peers.md
      - results.md
      - trained_results.md
      - unmasking_results.md
      - source_results.md
  - Machines:
      - kernels.md
      - accelerators.md
  - Reference:
      - commands.md
      - formats.md
      - api.md
      - reference/decoding.md
      - reference/models.md
      - reference/strategies.md
      - reference/evaluation.md
      - reference/core.md
      - reference/drafting.md
      - reference/verifiers.md
      - reference/resources.md
      - reference/unmasking.md
      - reference/training.md
