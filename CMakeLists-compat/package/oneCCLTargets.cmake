# Defines the imported targets, for the package and for a build from source alike.

# oxccl_import_shared(<name> <include folder> <library folder> [GLOBAL])
function(oxccl_import_shared name include libdir)
  add_library(${name} SHARED IMPORTED ${ARGN})
  set_target_properties(${name} PROPERTIES
    IMPORTED_LOCATION "${libdir}/libccl.so.2.0"
    IMPORTED_SONAME libccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${include}")
endfunction()

# oxccl_import_static(<name> <include folder> <library folder> <libraries that it needs> [GLOBAL])
function(oxccl_import_static name include libdir libraries)
  add_library(${name} STATIC IMPORTED ${ARGN})
  set_target_properties(${name} PROPERTIES
    IMPORTED_LOCATION "${libdir}/libccl.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include}"
    INTERFACE_LINK_LIBRARIES "${libraries}")
endfunction()

# oxccl_import_dlopen(<name> <include folder> [GLOBAL])
function(oxccl_import_dlopen name include)
  add_library(${name} INTERFACE IMPORTED ${ARGN})
  set_target_properties(${name} PROPERTIES
    INTERFACE_COMPILE_DEFINITIONS OXCCL_DLOPEN
    INTERFACE_INCLUDE_DIRECTORIES "${include}"
    INTERFACE_LINK_LIBRARIES -ldl)
endfunction()
