# `make docs` gathers the pages and the files that they link to, so that the links work in the repository too.
site_name: optim_gpu
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [docs/site.css]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: /bench/results/
markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
            filters: ["!^_", "^__init__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - docs/tutorial.md
  - docs/recipes.md
  - Guides:
      - docs/choosing.md
      - docs/usage.md
      - docs/training.md
      - docs/checkpoints.md
      - docs/precision.md
      - docs/fitting.md
      - docs/solvers.md
      - docs/torch.md
      - docs/muon.md
      - docs/memory.md
      - docs/distributed.md
      - docs/cpu.md
      - docs/rules.md
  - Switching:
      - docs/libraries.md
      - docs/moving.md
  - Reference:
      - docs/api/classes.md
      - docs/api/functions.md
      - docs/api/optimizer.md
      - docs/api/torch.md
      - docs/api/declaration.md
      - docs/numerics.md
      - docs/reference.md
      - docs/performance.md
      - docs/gpu-check.md
      - docs/glossary.md
      - CHANGELOG.md
  - Contributing:
      - docs/architecture.md
