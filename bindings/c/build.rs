//! Gives the shared object oneCCL's name.

fn main() {
    oxccl_link::shared_object("libccl.so.2");
}
