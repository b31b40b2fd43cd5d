name: videoarray
display_name: videoarray
contributions:
  commands:
    - id: videoarray.get_reader
      python_name: videoarray._apps.napari_reader:get_reader
      title: Open a video as a lazy array
    - id: videoarray.write_image
      python_name: videoarray._apps.napari_writer:write_image
      title: Save an image layer as a video
  writers:
    - command: videoarray.write_image
      display_name: video
      layer_types: [image]
      filename_extensions: [.mp4, .mov, .mkv, .webm, .avi, .gif]
  readers:
    - command: videoarray.get_reader
      accepts_directories: true
      filename_patterns: [
        "*.264", "*.265", "*.3gp", "*.asf", "*.avi", "*.dv", "*.flv", "*.h264", "*.h265", "*.hevc",
        "*.ivf", "*.m2ts", "*.m2v", "*.m4v", "*.mj2", "*.mjpeg", "*.mjpg", "*.mkv", "*.mov",
        "*.mp4", "*.mpeg", "*.mpg", "*.mts", "*.mxf", "*.nut", "*.ogv", "*.rm", "*.ts", "*.vob",
        "*.webm", "*.wmv", "*.y4m", "*.cine", "*.dav", "*.ser",
        "*.tif", "*.tiff", "*.btf", "*.tf8"
      ]
