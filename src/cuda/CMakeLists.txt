if(NOT PYCONV_CUDA)
  target_sources(pyconv PRIVATE absent.cpp)
  return()
endif()
