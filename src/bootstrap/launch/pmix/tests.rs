//! The C compiler compares oxccl's declarations with PMIx's header.

use std::any::type_name_of_val;
use std::mem::offset_of;
use std::process::Command;

use super::abi::{self, Functions, Info, Proc, Value};

/// The C spelling of the type that Rust prints as `rust`.
fn c_type(rust: &str) -> String {
    if let Some((arguments, result)) =
        rust.strip_prefix("unsafe extern \"C\" fn(").and_then(|f| f.split_once(") -> "))
    {
        let arguments: Vec<_> = arguments.split(", ").map(c_type).collect();
        return format!("{} (*)({})", c_type(result), arguments.join(", "));
    }
    match rust.split_once(' ') {
        Some(("*const", "i8" | "u8")) => "const char *".into(),
        Some(("*const", target)) => format!("const {} *", c_type(target)),
        Some((_, target)) => format!("{} *", c_type(target)),
        None => match rust {
            "" => "void".into(),
            "u8" => "uint8_t".into(),
            "i32" => "int".into(),
            "usize" => "size_t".into(),
            path => format!("pmix_{}_t", path.rsplit("::").next().unwrap().to_lowercase()),
        },
    }
}

fn type_of<T>(field: fn(Functions) -> T) -> String {
    c_type(type_name_of_val(&field).split_once(" -> ").unwrap().1)
}

#[test]
#[ignore = "needs PMIx's header"]
fn the_declarations_match_the_header() {
    let numbers = [
        ("PMIX_SUCCESS", abi::SUCCESS as usize),
        ("PMIX_BOOL", abi::BOOL.into()),
        ("PMIX_STRING", abi::STRING.into()),
        ("PMIX_UINT32", abi::UINT32.into()),
        ("PMIX_GLOBAL", abi::GLOBAL.into()),
        ("PMIX_RANK_WILDCARD", abi::RANK_WILDCARD as usize),
        ("sizeof(pmix_data_type_t)", size_of_val(&abi::BOOL)),
        ("sizeof(pmix_proc_t)", size_of::<Proc>()),
        ("offsetof(pmix_proc_t, rank)", offset_of!(Proc, rank)),
        ("sizeof(pmix_value_t)", size_of::<Value>()),
        ("offsetof(pmix_value_t, data)", offset_of!(Value, data)),
        ("sizeof(pmix_info_t)", size_of::<Info>()),
        ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags)),
        ("offsetof(pmix_info_t, value)", offset_of!(Info, value)),
    ];
    let keys =
        [("JOB_SIZE", abi::JOB_SIZE), ("LOCAL_SIZE", abi::LOCAL_SIZE), ("COLLECT_DATA", abi::COLLECT_DATA)];
    let functions = [
        ("Initialized", type_of(|pmix| pmix.initialized)),
        ("Init", type_of(|pmix| pmix.init)),
        ("Finalize", type_of(|pmix| pmix.finalize)),
        ("Put", type_of(|pmix| pmix.put)),
        ("Commit", type_of(|pmix| pmix.commit)),
        ("Fence", type_of(|pmix| pmix.fence)),
        ("Get", type_of(|pmix| pmix.get)),
        ("Error_string", type_of(|pmix| pmix.error_string)),
    ];
    let claims = [
        numbers.map(|(name, value)| format!("assert(({name}) == {value});\n")).concat(),
        keys.map(|(name, key)| format!("assert(!strcmp(PMIX_{name}, {key:?}));\n")).concat(),
        functions.map(|(name, c)| format!("assert(_Generic(&PMIx_{name}, {c}: 1, default: 0));\n")).concat(),
    ];
    let includes = ["assert", "stddef", "pmix"].map(|name| format!("#include <{name}.h>\n")).concat();
    let folder = tempfile::tempdir().unwrap();
    let source = format!("{includes}int main(void) {{\n{}}}\n", claims.concat());
    std::fs::write(folder.path().join("abi.c"), source).unwrap();
    let script = "cc $(pkg-config --cflags pmix) abi.c -o abi && ./abi";
    assert!(Command::new("sh").args(["-c", script]).current_dir(&folder).status().unwrap().success());
}
