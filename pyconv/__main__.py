from pyconv import show_config

show_config()
