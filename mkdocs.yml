# Build the site with `python run.py mkdocs build --strict`, or read it with `python run.py mkdocs serve`.
site_name: input_pipeline
site_description: A fast, exactly resumable image input pipeline for JAX.
site_dir: build/site
use_directory_urls: false
hooks: [scripts/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # Pygments highlights the code instead, so the site loads nothing from elsewhere.
extra_css: [site.css]
markdown_extensions:
  - codehilite: { guess_lang: false, noclasses: true }
  - toc: { permalink: true }

nav:
  - Overview: README.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Troubleshooting: troubleshooting.md
  - Load data:
      - guides/load-a-folder.md
      - guides/load-tables-and-arrays.md
      - guides/augment.md
      - guides/sample-and-split.md
      - guides/write-a-loop.md
      - guides/migrate.md
  - Train models:
      - guides/train-on-photos.md
      - guides/fine-tune.md
      - guides/segment.md
      - guides/detect.md
      - guides/captions.md
      - guides/cache-latents.md
      - guides/own-model.md
      - guides/run-experiments.md
      - guides/use-a-run.md
  - Scale up:
      - guides/speed-up.md
      - guides/buckets.md
      - guides/accelerators.md
  - Reference:
      - reference/sources.md
      - reference/files.md
      - reference/loaders.md
      - reference/transforms.md
      - reference/orders.md
      - reference/recipes.md
      - reference/storage.md
      - reference/compat.md
      - reference/support.md
      - reference/commands.md
      - reference/config.md
      - reference/training.md
      - reference/tasks.md
      - reference/models.md
      - reference/formats.md
  - Measurements:
      - performance.md
      - results.md
      - reference/benchmarks.md
      - Benchmark tables: reference/benchmark-tables.md
  - The project:
      - Changelog: CHANGELOG.md
      - design.md
      - contributing.md
      - reference/extending.md
      - reference/kernels.md
