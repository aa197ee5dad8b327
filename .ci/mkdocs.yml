site_name: pymc_tall
docs_dir: ../docs
site_dir: ../site
theme: readthedocs
strict: true
hooks: [lessons.py]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Getting started: index.md
  - Which models work: models.md
  - Choosing a method: methods.md
  - How it works: how-it-works.md
  - Groups, trends and maps: many-groups.md
  - Latent values and missing data: latent-values.md
  - Several modes: modes.md
  - Discrete variables and other steps: other-steps.md
  - Reading stats and warnings: stats-and-warnings.md
  - Checking a fit: checking.md
  - Writing an acceptance test: writing-a-test.md
  - After the fit: after-the-fit.md
  - Post-stratification: post-stratification.md
  - Data beyond memory: dask.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
