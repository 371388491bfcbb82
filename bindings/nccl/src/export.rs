//! How a function is exported.

/// Exports each function under its name, and with a `p` before it for profilers to call. Neither calls
/// the other, since a profiler replaces the first.
macro_rules! export_as_is {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $result:ty $body:block)+) => {$(
        const _: () = {
            #[inline(never)]
            #[allow(clippy::too_many_arguments, reason = "they are NCCL's")]
            unsafe fn body($($parameter: $type),*) -> $result $body

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($parameter: $type),*) -> $result {
                // SAFETY: the header asks of the caller all that the body needs.
                unsafe { body($($parameter),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn for_profilers($($parameter: $type),*) -> $result {
                // SAFETY: as above.
                unsafe { body($($parameter),*) }
            }
        };
    )+};
}

/// Like `export_as_is`, for bodies that [`enter`](crate::status::enter) turns into an `ncclResult_t`.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $body:block)+) => {
        export_as_is! {$(
            fn $name($($parameter: $type),*) -> $crate::status::Status {
                $crate::status::enter(stringify!($name), || $body)
            }
        )+}
    };
}
