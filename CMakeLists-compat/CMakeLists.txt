# Builds and installs oxccl with plain CMake, alone or inside another project. See docs/install.md.
#
# install/install.sh does the work: it lays out a whole prefix in the build tree, the stage. The targets
# point there, and installing copies it.
cmake_minimum_required(VERSION 3.21...4.1)

get_filename_component(OXCCL_SOURCE "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
file(STRINGS "${OXCCL_SOURCE}/bindings/c/include/oneapi/ccl/v2/types.h" lines
  REGEX "^#define ONECCL_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . version)
project(oneCCL VERSION ${version} DESCRIPTION "oneCCL's API on oxccl" LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "oxccl runs only on 64-bit Linux.")
endif()
execute_process(COMMAND "${OXCCL_SOURCE}/install/version.sh"
  OUTPUT_VARIABLE OXCCL_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
message(STATUS "oxccl ${OXCCL_VERSION}, with the API of oneCCL ${PROJECT_VERSION}")

include(cmake/options.cmake)
include(cmake/toolkits.cmake)
include(cmake/stage.cmake)
include(cmake/targets.cmake)
include(cmake/python.cmake)
include(cmake/programs.cmake)

# As in oneCCL.
if(PROJECT_IS_TOP_LEVEL AND CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  set_property(CACHE CMAKE_INSTALL_PREFIX PROPERTY VALUE "${PROJECT_BINARY_DIR}/_install")
endif()
if(OXCCL_INSTALL)
  install(DIRECTORY "${stage}/" DESTINATION . USE_SOURCE_PERMISSIONS)
endif()
