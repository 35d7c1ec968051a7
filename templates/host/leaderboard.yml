# Verifies each pull request's bundles, and publishes the page from the default branch.
name: Leaderboard

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    # With an explicit shell, GitHub runs each step with -e and -o pipefail.
    shell: bash

jobs:
  verify:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      # Only maintainers change receipts, the version of tad-eval and existing bundles.
      # HEAD is GitHub's test merge, so HEAD^1 is the tip of the base branch. The event's base.sha can be older.
      - name: Check that the pull request only adds new directories under bundles/
        run: |
          git diff --no-renames --name-only -z HEAD^1 HEAD | while IFS= read -r -d '' file; do
            directory=$(cut -d/ -f1-2 <<<"$file")
            if [[ $file != bundles/*/* ]] || git cat-file -e "HEAD^1:$directory" 2>/dev/null; then
              echo "Not part of a new bundle: $file"
              exit 1
            fi
          done
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - run: pip install -r requirements.txt
      - name: Verify every bundle, and build the page
        run: tad-eval report bundles --output site --only_verified --receipts receipts

  build:
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - run: pip install -r requirements.txt
      - name: Verify every bundle, and build the page
        run: tad-eval report bundles --output site --only_verified --receipts receipts
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    needs: build
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
