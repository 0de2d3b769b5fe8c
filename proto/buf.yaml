version: v2
lint:
  use:
    - STANDARD
    - COMMENT_RPC
    - COMMENT_SERVICE
breaking:
  use:
    - FILE
  # 0.2.0 had none, so its Go users name a package themselves, which overrides this option.
  except: [FILE_SAME_GO_PACKAGE]
