//! oneCCL's C API.
