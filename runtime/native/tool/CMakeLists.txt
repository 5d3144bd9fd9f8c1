# The library `kiln` and the program `kiln-run`. Another project can take this folder with add_subdirectory.
cmake_minimum_required(VERSION 3.13)
project(kiln C)

if(CMAKE_C_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "The runtime calls models by the System V convention, which MSVC lacks. Use Clang or MinGW.")
endif()
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

add_library(kiln kiln.c)
set_target_properties(kiln PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
if(WIN32 AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # GCC 12 crashes while writing Windows unwind tables for a function that calls by the other convention.
  target_compile_options(kiln PRIVATE -fno-asynchronous-unwind-tables)
endif()
target_include_directories(kiln PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kiln PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(kiln-run kiln-run.c)
set_target_properties(kiln-run PROPERTIES C_STANDARD 11)
target_link_libraries(kiln-run PRIVATE kiln)
