# The target `oxccl-wheel`. Installing a wheel is left to pip.

if(NOT OXCCL_PYTHON)
  return()
endif()

find_package(Python3 REQUIRED COMPONENTS Interpreter)
oxccl_report(Python "${Python3_EXECUTABLE} builds a wheel in ${PROJECT_BINARY_DIR}/wheels")
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS
  "${OXCCL_SOURCE}/bindings/python/*.py" "${OXCCL_SOURCE}/bindings/python/*.rs")
add_custom_command(OUTPUT "${PROJECT_BINARY_DIR}/wheels.stamp"
  COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS --unset=MFLAGS "CARGO_TARGET_DIR=${OXCCL_TARGET_DIR}"
    "CARGO=${OXCCL_CARGO}" "${Python3_EXECUTABLE}" -m pip wheel --no-deps
    --wheel-dir "${PROJECT_BINARY_DIR}/wheels" "${OXCCL_SOURCE}"
  COMMAND "${CMAKE_COMMAND}" -E touch "${PROJECT_BINARY_DIR}/wheels.stamp"
  DEPENDS ${inputs} ${sources} ${python_sources} "${OXCCL_SOURCE}/pyproject.toml"
  COMMENT "Building oxccl's wheel"
  USES_TERMINAL VERBATIM)
add_custom_target(oxccl-wheel ALL DEPENDS "${PROJECT_BINARY_DIR}/wheels.stamp")
add_dependencies(oxccl-wheel oxccl)
