# whisper-cli verifies a Whisper file.
channels:
  - conda-forge
dependencies:
  - whisper.cpp=1.8.3
