site_name: ardist
site_description: Any autoregressive model as a NumPyro distribution.
use_directory_urls: false
exclude_docs: __pycache__/
extra_css: [wide.css]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.tabs, navigation.footer]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members: false
            heading_level: 2
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
              returns_multiple_items: false
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/forecast.md
      - tutorials/totals.md
      - tutorials/compare.md
      - tutorials/behaviour.md
      - tutorials/table.md
      - tutorials/tokens.md
  - Guides:
      - guides/concepts.md
      - guides/parts.md
      - guides/filters.md
      - guides/data.md
      - guides/gaps.md
      - guides/scenarios.md
      - guides/two-seasons.md
      - guides/latent-series.md
      - guides/training.md
      - guides/devices.md
      - guides/own-parts.md
      - guides/other-libraries.md
      - guides/translations.md
  - Reference:
      - API:
          - reference/api/distribution.md
          - reference/api/data.md
          - reference/api/inference.md
          - reference/api/training.md
          - reference/api/networks.md
          - reference/api/filters.md
          - reference/api/heads.md
          - reference/api/orderings.md
          - reference/api/plots.md
          - reference/api/interfaces.md
      - reference/refits.md
      - reference/sampling.md
      - reference/checks.md
      - reference/limits.md
      - reference/files.md
      - reference/performance.md
      - reference/accuracy.md
      - reference/examples.md
  - Design:
      - design/architecture.md
      - design/testing.md
