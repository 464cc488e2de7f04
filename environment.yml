# conda env create -f environment.yml, from the root of a checkout. docs/install.md says how to get a CUDA build.
name: ewc-nb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  # Everything compiled comes from conda-forge: on Windows, pip's torch beside conda's NumPy can kill the kernel.
  - pytorch>=2.6
  - torchvision>=0.21
  - beautifulsoup4>=4.12
  - cloudpickle>=3
  - filelock>=3.12
  - ipykernel>=6
  - ipywidgets>=7.7
  - jinja2>=3
  - joblib>=1.4
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - nbclient>=0.8
  - nbconvert-core>=7.16.5
  - numpy>=1.26
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10
  - platformdirs>=3
  - pooch>=1.8
  - psutil>=5.9
  - pygments>=2.15
  - scikit-learn>=1.4
  - scipy>=1.11
  - seaborn-base>=0.13
  - tqdm>=4.66
  - pip
  - pip:
      - -e .[pages]
