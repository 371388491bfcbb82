# The target `oxccl`, which runs install/install.sh into `stage`.

set(stage "${PROJECT_BINARY_DIR}/stage")
set(stamp "${PROJECT_BINARY_DIR}/stage.stamp")
set(profiles "${PROJECT_BINARY_DIR}/coverage")

# No flag for the defaults, so that Cargo reuses what a plain `cargo build` has made.
set(feature_flags "")
set(added "${features}")
set(dropped "${default_features}")
list(REMOVE_ITEM dropped ${features} "")
if(dropped)
  list(APPEND feature_flags --no-default-features)
else()
  list(REMOVE_ITEM added ${default_features} "")
endif()
if(added)
  list(JOIN added , added)
  list(APPEND feature_flags --features=${added})
endif()

if(NOT OXCCL_TARGET_DIR)
  set(OXCCL_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo")
endif()
# Make does not lend its job slots to this command, and Cargo would warn of that.
set(cargo_environment --unset=MAKEFLAGS --unset=MFLAGS "CARGO_TARGET_DIR=${OXCCL_TARGET_DIR}")
if(build_type STREQUAL "relwithdebinfo")
  list(APPEND cargo_environment CARGO_PROFILE_RELEASE_DEBUG=true)
endif()
if(ENABLE_MPI)
  list(APPEND cargo_environment "MPICC=${MPI_C_COMPILER}")
endif()
if(OXCCL_COVERAGE)
  list(APPEND cargo_environment "RUSTFLAGS=$ENV{RUSTFLAGS} -C instrument-coverage")
endif()
if(CMAKE_CROSSCOMPILING)
  string(MAKE_C_IDENTIFIER "CARGO_TARGET_${rust_target}_LINKER" name)
  string(TOUPPER "${name}" name)
  list(APPEND cargo_environment "${name}=${CMAKE_C_COMPILER}")
endif()

# Instrumented build scripts would leave their profiles among the sources. And `make install DESTDIR=x`
# exports DESTDIR, which is not meant for the stage.
set(command "${CMAKE_COMMAND}" -E env ${cargo_environment} LLVM_PROFILE_FILE=/dev/null --unset=DESTDIR)
if(CMAKE_CROSSCOMPILING)
  list(APPEND command "LD=${CMAKE_LINKER}" "AR=${CMAKE_AR}" "OBJCOPY=${CMAKE_OBJCOPY}" "STRIP=${CMAKE_STRIP}")
endif()
list(APPEND command "CARGO=${OXCCL_CARGO}" "SYCL_ROOT=${sycl_root}" "${OXCCL_SOURCE}/install/install.sh"
  "${stage}" "--libdir=${libdir}" "--profile=${profile}" "--target=${rust_target}")
if(NOT should_strip)
  list(APPEND command --no-strip)
endif()
if(NOT sycl_root)
  list(APPEND command --without=sycl)
endif()
foreach(part IN ITEMS static cli cpp nccl nccl-net)
  string(MAKE_C_IDENTIFIER "OXCCL_${part}" name)
  string(TOUPPER ${name} name)
  if(NOT ${name})
    list(APPEND command --without=${part})
  endif()
endforeach()

set(folders bindings/c bindings/cpp bindings/nccl bindings/sycl install CMakeLists-compat/package)
if(OXCCL_FROM)
  list(APPEND command "--from=${OXCCL_FROM}")
  file(GLOB inputs "${OXCCL_FROM}/libccl.*" "${OXCCL_FROM}/libnccl*.so" "${OXCCL_FROM}/oxccl")
else()
  list(APPEND command ${feature_flags})
  list(APPEND folders src backends bindings/link bindings/nccl-net cli)
  set(inputs "${OXCCL_SOURCE}/Cargo.toml" "${OXCCL_SOURCE}/Cargo.lock")
endif()
# Cargo would know best what has changed, but then `sudo make install` would run it too.
list(TRANSFORM folders REPLACE ".+" "${OXCCL_SOURCE}/\\0/*")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folders})

# What other options have left in the stage must not be installed.
if(NOT "${command}" STREQUAL "${OXCCL_STAGED_BY}")
  file(REMOVE_RECURSE "${stage}" "${stamp}")
  set(OXCCL_STAGED_BY "${command}" CACHE INTERNAL "")
endif()

# The headers are there from now on, so that the dlopen mode need not wait for Cargo.
set(header_options "")
if(NOT OXCCL_CPP)
  set(header_options --without-cpp)
endif()
execute_process(COMMAND "${OXCCL_SOURCE}/install/headers.sh" ${header_options} "${stage}/include"
  COMMAND_ERROR_IS_FATAL ANY)
set(headers "${sources}")
list(FILTER headers INCLUDE REGEX "/bindings/(c|cpp)/(include|dlopen)/")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})

set(libraries "${stage}/${libdir}/libccl.so.2.0")
if(OXCCL_STATIC)
  list(APPEND libraries "${stage}/${libdir}/libccl.a")
endif()
add_custom_command(OUTPUT "${stamp}"
  BYPRODUCTS ${libraries}
  COMMAND ${command}
  COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
  DEPENDS ${inputs} ${sources}
  COMMENT "Building oxccl"
  USES_TERMINAL VERBATIM)
add_custom_target(oxccl ALL DEPENDS "${stamp}")
