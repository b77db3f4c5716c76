site_name: robust_clip
site_description: Training classifiers on wrong labels, in JAX.
site_dir: build/manual
strict: true
use_directory_urls: false # So that the pages also open from a disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [wide.css]
theme:
  name: material
  font: false # The default is fetched from Google.
  features: [navigation.sections, navigation.footer, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:FencedExamples]
            docstring_options: { warn_missing_types: false }
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: false
            separate_signature: true
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "!^(rate|weigh|counts_disputes)$"] # The last three are internal to TauRule.
nav:
  - index.md
  - Tutorials:
      - Your own training loop: tutorials/own_loop.md
      - A table for a paper: tutorials/experiment.md
      - A mislabelled file: tutorials/mislabelled.md
  - How to:
      - choosing.md
      - library.md
      - recipes.md
      - training.md
      - sweeps.md
      - pretrained.md
      - extending.md
      - cluster.md
      - large_sets.md
      - fit.md
      - media.md
  - Ideas:
      - clipping.md
      - auto.md
      - methods.md
      - verdicts.md
      - glossary.md
  - Results:
      - benchmark.md
      - results.md
      - fit_results.md
      - speed.md
      - sources.md
  - Reference:
      - Python: reference.md
      - Commands and flags: commands.md
      - data.md
      - noise.md
      - formats.md
      - CHANGELOG.md
