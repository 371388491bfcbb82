# The package's targets, and those that oneCCL's own build has.

include("${PROJECT_SOURCE_DIR}/package/oneCCLTargets.cmake")

# With a source, an interface library can be named to the build tool, as in `make ccl`.
function(oxccl_add_in_tree name imported)
  add_dependencies(${imported} oxccl)
  add_library(${name} INTERFACE EXCLUDE_FROM_ALL "${stage}/include/oxccl.h")
  add_dependencies(${name} oxccl)
  target_link_libraries(${name} INTERFACE ${imported})
  set_target_properties(${name} PROPERTIES
    INCLUDE_DIRECTORIES "${stage}/include" INTERFACE_INCLUDE_DIRECTORIES "${stage}/include")
endfunction()

set(folders "${stage}/include" "${stage}/${libdir}")
set(needs -Wl,-z,nodelete -lpthread -ldl -lrt -lm)
if(ENABLE_MPI)
  list(APPEND needs ${MPI_C_LIBRARIES})
endif()

oxccl_import_dlopen(oneCCL::ccl_dlopen "${stage}/include" GLOBAL)
oxccl_import_shared(oneCCL::ccl ${folders} GLOBAL)
oxccl_add_in_tree(ccl oneCCL::ccl)
if(OXCCL_STATIC)
  oxccl_import_static(oneCCL::ccl_static ${folders} "${needs}" GLOBAL)
  oxccl_add_in_tree(ccl-static oneCCL::ccl_static)
endif()

if(NOT oneCCL_USE_STATIC_LIBS)
  add_library(oneCCL ALIAS oneCCL::ccl)
elseif(OXCCL_STATIC)
  add_library(oneCCL ALIAS oneCCL::ccl_static)
else()
  message(FATAL_ERROR "oneCCL_USE_STATIC_LIBS is on, but OXCCL_STATIC is off.")
endif()

if(OXCCL_CLI)
  add_executable(oneCCL::oxccl IMPORTED GLOBAL)
  set_target_properties(oneCCL::oxccl PROPERTIES IMPORTED_LOCATION "${stage}/bin/oxccl")
  add_dependencies(oneCCL::oxccl oxccl)
endif()
