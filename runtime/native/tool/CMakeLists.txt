# The library `kiln` and the program `kiln-run`. Another project can take this folder with add_subdirectory.
cmake_minimum_required(VERSION 3.15)
project(kiln C)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The runtime calls models by the System V convention, which MSVC lacks.
option(KILN_DLL_BY_ZIG "Build kiln.dll and kiln.lib with the ziglang package of Python" ${MSVC})

if(KILN_DLL_BY_ZIG)
  find_package(Python REQUIRED)
  execute_process(COMMAND ${Python_EXECUTABLE} -m ziglang version RESULT_VARIABLE failure OUTPUT_QUIET ERROR_QUIET)
  if(failure)
    message(FATAL_ERROR "MSVC cannot build the runtime, so Zig does. Run: ${Python_EXECUTABLE} -m pip install ziglang")
  endif()
  set(cpu x86_64)
  if(CMAKE_C_COMPILER_ARCHITECTURE_ID STREQUAL "ARM64")
    set(cpu aarch64)
  endif()
  add_custom_command(
    OUTPUT kiln.dll kiln.lib
    DEPENDS kiln.c kiln.h kiln.def
    COMMAND ${Python_EXECUTABLE} -m ziglang cc -target ${cpu}-windows-gnu -O2 -s -shared
            ${PROJECT_SOURCE_DIR}/kiln.c ${PROJECT_SOURCE_DIR}/kiln.def -o kiln.dll -Wl,--out-implib,kiln.lib
    VERBATIM)
  add_custom_target(kiln-dll DEPENDS kiln.dll kiln.lib)
  add_library(kiln SHARED IMPORTED GLOBAL)
  set_target_properties(kiln PROPERTIES
    IMPORTED_LOCATION ${PROJECT_BINARY_DIR}/kiln.dll
    IMPORTED_IMPLIB ${PROJECT_BINARY_DIR}/kiln.lib
    INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR})
  add_dependencies(kiln kiln-dll)
else()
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
endif()

add_executable(kiln-run kiln-run.c)
set_target_properties(kiln-run PROPERTIES C_STANDARD 11)
target_link_libraries(kiln-run PRIVATE kiln)
if(KILN_DLL_BY_ZIG)
  add_custom_command(TARGET kiln-run POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:kiln> $<TARGET_FILE_DIR:kiln-run> VERBATIM)
endif()
