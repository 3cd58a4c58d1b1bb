# conda env create --file environment.yml; then, in that environment: pip install --no-deps .
name: jbayes
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
  - arviz>=0.22
  - formulaic>=1.2
  - h5netcdf>=1.3
  - h5py>=3.10
  - jax>=0.7.2
  - matplotlib-base>=3.8
  - numpy>=2.0
  - numpyro>=0.19
  - openpyxl>=3.1
  - optax>=0.2.5
  - pandas>=2.2
  - psutil>=5.9
  - pyarrow>=15
  - scipy>=1.13
  - threadpoolctl>=3.1
  - tqdm>=4.66
  - xarray>=2025.9
  - pip:
      - bed-reader>=1.0
      - funsor>=0.4.6
