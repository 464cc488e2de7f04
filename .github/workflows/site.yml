# Publishes the lessons without their solutions. Under Settings → Pages, choose GitHub Actions as the source.
name: site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

concurrency: site

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install '.[pages]'
      - name: Build the site
        run: >-
          ewc-nb handout "$RUNNER_TEMP/site" --html --from notebooks
          --source "git+$GITHUB_SERVER_URL/$GITHUB_REPOSITORY@$GITHUB_SHA"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: ${{ runner.temp }}/site
      # Colab opens notebooks only from a branch. A push with this token starts no Pages build, so the site is not here.
      - name: Put the students' notebooks on the branch gh-pages
        run: |
          git checkout --orphan gh-pages
          git rm -r --quiet --cached .
          git -C "$RUNNER_TEMP/site" --git-dir "$GITHUB_WORKSPACE/.git" --work-tree . add notebooks
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com commit --quiet --message "Publish $GITHUB_SHA"
          git push --force origin gh-pages

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
