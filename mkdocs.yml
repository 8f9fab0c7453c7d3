site_name: midstream
use_directory_urls: false  # so that the site also opens from a folder
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
hooks: [docs/tools/links.py]
exclude_docs: |
  tools/
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Guide:
      - tutorial.md
      - where.md
      - evidence.md
      - circuits.md
      - greater-than.md
      - edges.md
      - steering.md
      - features.md
      - monitors.md
      - glossary.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/signatures.md
      - reference/results.md
      - reference/extract.md
      - reference/prompts.md
      - reference/answers.md
      - reference/labels.md
      - reference/generating.md
      - reference/probes.md
      - reference/transfer.md
      - reference/lens.md
      - reference/heads.md
      - reference/pictures.md
      - reference/features.md
      - reference/compare.md
      - reference/evidence.md
      - reference/patching.md
      - reference/circuits.md
      - reference/steering.md
      - reference/align.md
      - reference/erase.md
      - reference/interventions.md
      - reference/report.md
      - reference/catalog.md
      - reference/publishing.md
      - reference/corpora.md
      - reference/offloading.md
      - reference/gpu.md
      - reference/cluster.md
      - reference/extending.md
      - reference/format.md
  - Measurements:
      - calibration.md
      - precedence.md
      - regression.md
      - speed.md
      - peers.md
