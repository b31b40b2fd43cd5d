name: videoarray
display_name: videoarray
contributions:
  commands:
    - id: videoarray.get_reader
      python_name: videoarray._apps.napari_reader:get_reader
      title: Open a video as a lazy array
  readers:
    - command: videoarray.get_reader
      accepts_directories: true
      filename_patterns: [
        "*.264", "*.265", "*.3gp", "*.asf", "*.avi", "*.dv", "*.flv", "*.h264", "*.h265", "*.hevc",
        "*.ivf", "*.m2ts", "*.m2v", "*.m4v", "*.mj2", "*.mjpeg", "*.mjpg", "*.mkv", "*.mov",
        "*.mp4", "*.mpeg", "*.mpg", "*.mts", "*.mxf", "*.nut", "*.ogv", "*.rm", "*.ts", "*.vob",
        "*.webm", "*.wmv", "*.y4m", "*.cine", "*.dav", "*.ser"
      ]
