//! Each check of the audit passes a good library, and fails one that is made to break it.

mod support;

use serde_json::Value;
use xshell::{Cmd, Shell, TempDir, cmd};

use crate::support::{contains, refuses, root, scratch};

/// A stand-in for libccl.so.2, with the exports that are pinned.
struct Library {
    sh: Shell,
    _folder: TempDir,
}

impl Library {
    fn new(source: &str, options: &[&str]) -> Self {
        let (sh, _folder) = scratch();
        let library = Self { sh, _folder };
        library.build(source, options);
        library
    }

    fn build(&self, source: &str, options: &[&str]) {
        let abi = self.sh.read_file(root().join("bindings/c/tests/abi.txt")).unwrap();
        let exports = abi.lines().filter_map(|line| line.strip_prefix("export "));
        let exports: String = exports.map(|name| format!("void {name}(void) {{}}\n")).collect();
        self.sh.write_file("library.c", exports + source).unwrap();
        let link = cmd!(self.sh, "cc -shared -fPIC -w library.c -Wl,-soname,libccl.so.2 -o unstripped.so");
        link.args(options).run().unwrap();
        cmd!(self.sh, "strip unstripped.so -o libccl.so.2").run().unwrap();
    }

    fn audit_of(&self, file: &str) -> Cmd<'_> {
        let audit = self.sh.cmd(root().join("install/release/audit.py"));
        audit.args([file, "--symbols=unstripped.so", "--json=report.json"])
    }

    fn audit(&self) -> Cmd<'_> {
        self.audit_of("libccl.so.2").args(["--budget=100,000", "--glibc=2.28"])
    }

    fn report(&self) -> Value {
        serde_json::from_str(&self.sh.read_file("report.json").unwrap()).unwrap()
    }

    fn bytes(&self) -> u64 {
        self.sh.read_binary_file("libccl.so.2").unwrap().len() as u64
    }
}

/// A function with a Rust name. Its prologue and epilogue add a few bytes.
fn code_of(name: &str, bytes: u32) -> String {
    let symbol = format!("_ZN{}{name}4code17h0123456789abcdefE", name.len());
    format!("__attribute__((used)) static void {symbol}(void) {{ __asm__(\".skip {bytes}\"); }}\n")
}

#[test]
fn the_report_accounts_for_every_byte() {
    let library = Library::new(&code_of("oxccl_ofi", 20_000), &[]);
    let table = library.audit().read().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    for row in [" .text 2", " oxccl_ofi 20,0", " ofi 20,0", " onecclAllReduce "] {
        contains(&table, row);
    }
    let report = library.report();
    let sections = report["sizes"]["sections"].as_object().unwrap().values();
    assert_eq!(sections.map(|bytes| bytes.as_u64().unwrap()).sum::<u64>(), library.bytes());
    assert_eq!(report["size"], library.bytes());
    assert_eq!(report["sizes"]["features"]["ofi"], report["sizes"]["crates"]["oxccl_ofi"]);
    assert!(report["exports"].as_array().unwrap().contains(&"onecclAllReduce".into()));
    assert_eq!(report["faults"], Value::Array(Vec::new()));
}

#[test]
fn the_budget_holds_to_the_byte() {
    let library = Library::new("", &[]);
    library.audit().arg(format!("--budget={}", library.bytes())).read().unwrap();
    refuses(library.audit().arg(format!("--budget={}", library.bytes() - 1)), " 1 over its budget");
}

#[test]
fn what_grew_is_named() {
    let library = Library::new(&code_of("oxccl_ofi", 20_000), &[]);
    library.audit().args(["--baseline=baseline.json", "--record"]).read().unwrap();
    library.build(&(code_of("oxccl_ofi", 30_000) + &code_of("newcomer", 90_000)), &[]);
    refuses(library.audit().arg("--baseline=baseline.json"), "What grew: section .text +100,");
    for cause in ["over its budget", "crate newcomer +90,", "feature ofi +10,000"] {
        contains(library.report()["faults"][0].as_str().unwrap(), cause);
    }
}

#[test]
fn bad_input_is_refused() {
    let library = Library::new("", &[]);
    refuses(library.audit().arg("--symbols=libccl.so.2"), "has no symbols");
    refuses(library.audit().arg("--symbols=library.c"), "library.c is not a 64-bit ELF file");
    refuses(library.audit().arg("--glibc=new"), "'new' is not a version");
    refuses(library.audit().arg("--record"), "--record needs --baseline");
    refuses(library.audit_of("unstripped.so"), "is none of libccl.so.2");
    library.sh.write_file("later.json", r#"{"format": 2, "sizes": {}}"#).unwrap();
    refuses(library.audit().arg("--baseline=later.json"), "not an audit of format 1");
}

#[test]
fn the_exports_are_pinned() {
    let library = Library::new("int stray_data; void stray(void) {}", &[]);
    refuses(library.audit(), "does not list: stray, stray_data\n");
    library.build("", &["-DonecclSend=onecclSendRenamed"]);
    refuses(library.audit(), "no longer exports onecclSend\n");
}

#[test]
fn the_dynamic_section_is_pinned() {
    let library = Library::new("", &["-Wl,-soname,libccl.so.3"]);
    refuses(library.audit(), r#"SONAME is ["libccl.so.3"]"#);
    library.build("", &["-Wl,-rpath,/somewhere"]);
    refuses(library.audit(), "looks for libraries in /somewhere");
    cmd!(library.sh, "cc -shared -x c /dev/null -o libextra.so").run().unwrap();
    library.build("", &["-L.", "-Wl,--no-as-needed", "-lextra"]);
    refuses(library.audit(), "needs a new library: libextra.so\n");
}

#[test]
fn another_library_has_other_pins() {
    let library = Library::new("", &[]);
    library.sh.copy_file("libccl.so.2", "libnccl.so.2").unwrap();
    for fault in ["does not list: onecclAllGather", "no longer exports ncclAllGather", "not libnccl.so.2\n"] {
        refuses(library.audit_of("libnccl.so.2"), fault);
    }
}

#[test]
fn a_symbol_from_a_later_glibc_is_named() {
    let library =
        Library::new("__attribute__((used)) static int ask(void) { return getentropy(0, 0); }", &[]);
    library.audit().arg("--glibc=2.25").read().unwrap();
    refuses(library.audit().arg("--glibc=2.24"), "needs glibc 2.25, for getentropy\n");
}
