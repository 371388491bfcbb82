# Finds oxccl, or Intel's oneCCL, under a root. It stands alone: copy it into your CMAKE_MODULE_PATH.
#
# The root is the first that is set of the variables oneCCL_ROOT and CCL_ROOT, and then of the environment's.
# Only that folder is searched. With no root, CMake's usual places are.
#
# It gives oneCCL, oneCCL::ccl, oneCCL_VERSION, oneCCL_INCLUDE_DIRS and oneCCL_LIBRARIES, and from oxccl's
# package all that oneCCLConfig.cmake lists. The root and oneCCL_USE_STATIC_LIBS can change in a build tree.

include(FindPackageHandleStandardArgs)

function(_oneCCL_choose_root)
  foreach(root IN ITEMS "${oneCCL_ROOT}" "${CCL_ROOT}" "$ENV{oneCCL_ROOT}" "$ENV{CCL_ROOT}")
    if(root)
      # A build tool may run CMake again in another environment, so only a new root replaces the old.
      if(NOT root STREQUAL "${_oneCCL_ROOT}" AND DEFINED _oneCCL_ROOT)
        unset(oneCCL_DIR CACHE)
      endif()
      set(_oneCCL_ROOT "${root}" CACHE INTERNAL "")
      return()
    endif()
  endforeach()
  set(_oneCCL_ROOT "${_oneCCL_ROOT}" CACHE INTERNAL "")
endfunction()

# For an installation that has only headers and a library, such as one from a wheel.
function(_oneCCL_find_files)
  set(name libccl.so.2 libccl.so)
  if(oneCCL_USE_STATIC_LIBS)
    set(name libccl.a)
  endif()
  find_path(_oneCCL_include NAMES oneapi/ccl.h oneapi/ccl.hpp PATH_SUFFIXES include ${ARGN})
  find_library(_oneCCL_library NAMES ${name} PATH_SUFFIXES lib lib64 ${ARGN})
  set(include "${_oneCCL_include}")
  set(library "${_oneCCL_library}")
  unset(_oneCCL_include CACHE)
  unset(_oneCCL_library CACHE)
  if(NOT include OR NOT library)
    return()
  endif()

  # Intel's is in the first, and oxccl's in the second.
  foreach(header IN ITEMS "${include}/oneapi/ccl.h" "${include}/oneapi/ccl/v2/types.h")
    set(lines "")
    if(EXISTS "${header}")
      file(STRINGS "${header}" lines REGEX "^#define ONECCL_(MAJOR|MINOR|PATCH) ")
    endif()
    if(lines)
      string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
      list(JOIN numbers . version)
      set(oneCCL_VERSION "${version}" PARENT_SCOPE)
    endif()
  endforeach()
  if(NOT TARGET oneCCL)
    add_library(oneCCL UNKNOWN IMPORTED)
    set_target_properties(oneCCL PROPERTIES
      IMPORTED_LOCATION "${library}" INTERFACE_INCLUDE_DIRECTORIES "${include}")
    if(oneCCL_USE_STATIC_LIBS)
      target_link_libraries(oneCCL INTERFACE -Wl,-z,nodelete -lpthread -ldl -lrt -lm)
    endif()
  endif()
  set(oneCCL_INCLUDE_DIRS "${include}" PARENT_SCOPE)
endfunction()

_oneCCL_choose_root()
set(_oneCCL_where "")
set(_oneCCL_reason "Set oneCCL_ROOT or CCL_ROOT to its prefix.")
if(_oneCCL_ROOT)
  set(_oneCCL_where PATHS ${_oneCCL_ROOT} NO_DEFAULT_PATH)
  set(_oneCCL_reason "The root is ${_oneCCL_ROOT}.")
endif()

# This call inherits the version and the components that were asked for.
unset(oneCCL_INCLUDE_DIRS)
find_package(oneCCL QUIET CONFIG ${_oneCCL_where} PATH_SUFFIXES lib64/cmake/oneCCL)
if(oneCCL_FOUND AND NOT oneCCL_INCLUDE_DIRS AND TARGET oneCCL)
  get_target_property(oneCCL_INCLUDE_DIRS oneCCL INTERFACE_INCLUDE_DIRECTORIES)
elseif(NOT oneCCL_FOUND AND oneCCL_CONSIDERED_CONFIGS)
  unset(oneCCL_INCLUDE_DIRS)
  set(_oneCCL_reason "${oneCCL_CONSIDERED_CONFIGS} has version ${oneCCL_CONSIDERED_VERSIONS}.")
  string(APPEND _oneCCL_reason " ${oneCCL_NOT_FOUND_MESSAGE}")
elseif(NOT oneCCL_FOUND)
  _oneCCL_find_files(${_oneCCL_where})
endif()

if(oneCCL_INCLUDE_DIRS AND TARGET oneCCL)
  set(oneCCL_LIBRARIES oneCCL)
  set(_oneCCL_part shared)
  set(_oneCCL_name oneCCL::ccl)
  if(oneCCL_USE_STATIC_LIBS)
    set(_oneCCL_part static)
    set(_oneCCL_name oneCCL::ccl_static)
  endif()
  set(oneCCL_${_oneCCL_part}_FOUND TRUE)
  if(NOT TARGET ${_oneCCL_name})
    add_library(${_oneCCL_name} INTERFACE IMPORTED)
    set_target_properties(${_oneCCL_name} PROPERTIES INTERFACE_LINK_LIBRARIES oneCCL)
  endif()
endif()

find_package_handle_standard_args(oneCCL
  REQUIRED_VARS oneCCL_INCLUDE_DIRS
  VERSION_VAR oneCCL_VERSION
  HANDLE_VERSION_RANGE
  HANDLE_COMPONENTS
  REASON_FAILURE_MESSAGE "${_oneCCL_reason}")
foreach(_oneCCL_variable IN ITEMS where reason part name)
  unset(_oneCCL_${_oneCCL_variable})
endforeach()
