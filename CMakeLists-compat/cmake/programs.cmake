# The examples and the tests.

set(should_test ${BUILD_FT})
if(DEFINED BUILD_TESTING AND NOT BUILD_TESTING)
  set(should_test OFF)
endif()
if(should_test)
  enable_testing()
endif()

function(oxccl_add_test name)
  add_test(NAME oxccl.${name} COMMAND ${ARGN})
  set_tests_properties(oxccl.${name} PROPERTIES TIMEOUT 300)
  if(OXCCL_COVERAGE)
    set_tests_properties(oxccl.${name} PROPERTIES ENVIRONMENT "LLVM_PROFILE_FILE=${profiles}/%m.profraw")
  endif()
endfunction()

function(oxccl_add_program name source library folder)
  add_executable(oxccl-${name} "${source}")
  target_link_libraries(oxccl-${name} PRIVATE ${library})
  set_target_properties(oxccl-${name} PROPERTIES
    OUTPUT_NAME ${name}
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}"
    BUILD_RPATH "${stage}/${libdir}")
endfunction()

# Each checks its own result. Without the command to start two ranks, it runs as one.
function(oxccl_add_tested_program name)
  oxccl_add_program(${ARGV})
  if(should_test AND OXCCL_CLI AND NOT CMAKE_CROSSCOMPILING)
    oxccl_add_test(${name} oneCCL::oxccl run -n 2 -- $<TARGET_FILE:oxccl-${name}>)
  elseif(should_test)
    oxccl_add_test(${name} oxccl-${name})
  endif()
endfunction()

if(BUILD_EXAMPLES)
  file(GLOB examples CONFIGURE_DEPENDS "${OXCCL_SOURCE}/examples/c/*.c")
  foreach(source IN LISTS examples)
    get_filename_component(name "${source}" NAME_WE)
    oxccl_add_tested_program(${name} "${source}" oneCCL::ccl examples)
  endforeach()
endif()

# These meet through MPI, so starting them is left to its launcher.
if(BUILD_EXAMPLES AND OXCCL_CPP)
  include(CheckLanguage)
  check_language(CXX)
  if(CMAKE_CXX_COMPILER)
    enable_language(CXX)
    find_package(MPI QUIET COMPONENTS CXX)
  endif()
  if(MPI_CXX_FOUND)
    file(GLOB examples CONFIGURE_DEPENDS "${OXCCL_SOURCE}/examples/cpp/*.cpp")
    foreach(source IN LISTS examples)
      get_filename_component(name "${source}" NAME_WE)
      oxccl_add_program(${name}_cpp "${source}" "oneCCL::ccl;MPI::MPI_CXX" examples)
    endforeach()
  else()
    oxccl_report("The C++ examples" "off; they need a C++ compiler and MPI")
  endif()
endif()

if(NOT should_test)
  return()
endif()

set(source "${OXCCL_SOURCE}/examples/c/all_reduce.c")
oxccl_add_tested_program(shared "${source}" oneCCL::ccl tests)
oxccl_add_tested_program(dlopen "${source}" oneCCL::ccl_dlopen tests)
if(OXCCL_STATIC)
  oxccl_add_tested_program(static "${source}" oneCCL::ccl_static tests)
endif()

if(NOT OXCCL_FROM AND NOT CMAKE_CROSSCOMPILING)
  oxccl_add_test(cargo "${CMAKE_COMMAND}" -E env ${cargo_environment} "${OXCCL_CARGO}" test --locked)
  set_tests_properties(oxccl.cargo PROPERTIES LABELS long TIMEOUT 3600 WORKING_DIRECTORY "${OXCCL_SOURCE}")
endif()
