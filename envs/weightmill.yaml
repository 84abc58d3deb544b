# What the conversion jobs import. The libraries come through pip at the versions of
# requirements.lock, which conda-forge trails.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - blake3==1.0.12
      - gguf==0.19.0
      - huggingface_hub==2.8.0
      - ml_dtypes==0.6.0
      - msgspec==0.23.0
      - numpy==2.4.6
      - pandas==3.1.2
      - protobuf==7.37.1
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - sentencepiece==0.2.3
      - tokenizers==0.23.3
      - tqdm==4.70.2
      - xxhash==4.1.0
