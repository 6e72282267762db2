# Build the site with `python run.py mkdocs build --strict`, or read it with `python run.py mkdocs serve`.
site_name: input_pipeline
site_description: A fast, exactly resumable image input pipeline for JAX.

# The site is the repository's own files, so that the same relative links work in both places.
docs_dir: .
site_dir: build/site
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/examples/
  !/scripts/
  /scripts/*
  !/scripts/tpu_*.sh
  __pycache__/
use_directory_urls: false
plugins: [search, same-dir]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Load data:
      - docs/guides/load-a-folder.md
      - docs/guides/load-tables-and-arrays.md
      - docs/guides/augment.md
      - docs/guides/sample-and-split.md
      - docs/guides/write-a-loop.md
      - docs/guides/migrate.md
  - Train models:
      - docs/guides/train-on-photos.md
      - docs/guides/fine-tune.md
      - docs/guides/segment.md
      - docs/guides/detect.md
      - docs/guides/captions.md
      - docs/guides/cache-latents.md
      - docs/guides/own-model.md
      - docs/guides/run-experiments.md
      - docs/guides/use-a-run.md
  - Scale up:
      - docs/guides/speed-up.md
      - docs/guides/buckets.md
      - docs/guides/accelerators.md
  - Troubleshooting: docs/troubleshooting.md
  - Reference:
      - docs/reference/sources.md
      - docs/reference/files.md
      - docs/reference/loaders.md
      - docs/reference/transforms.md
      - docs/reference/orders.md
      - docs/reference/recipes.md
      - docs/reference/storage.md
      - docs/reference/compat.md
      - docs/reference/support.md
      - docs/reference/commands.md
      - docs/reference/config.md
      - docs/reference/training.md
      - docs/reference/tasks.md
      - docs/reference/models.md
      - docs/reference/formats.md
  - Measurements:
      - docs/performance.md
      - docs/results.md
      - docs/reference/benchmarks.md
      - docs/reference/benchmark-tables.md
  - The project:
      - Changelog: CHANGELOG.md
      - docs/design.md
      - docs/contributing.md
      - docs/reference/extending.md
      - docs/reference/kernels.md
