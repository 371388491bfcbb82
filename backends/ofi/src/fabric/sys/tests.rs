use std::io::Write;
use std::process::{Command, Stdio};

use super::*;

/// Whether the C compiler finds every claim true of the system's headers, or of those in `TEST_OFI_INCLUDE`.
fn headers_confirm(claims: &[String], diagnostics: Stdio) -> bool {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-xc", "-"])
        // Not set for Cargo, which would then compile `ring` and the core again.
        .envs(std::env::var_os("TEST_OFI_INCLUDE").map(|folder| ("CPATH", folder)))
        .stdin(Stdio::piped())
        .stderr(diagnostics)
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <rdma/fi_cm.h>\n#include <rdma/fi_rma.h>").unwrap();
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    drop(source);
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "needs libfabric's headers"]
fn the_declarations_match_the_headers() {
    let mut claims: Vec<_> = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}ULL")).collect();
    for (structure, member, offset, size) in MEMBERS {
        let member = member.trim_start_matches("r#");
        claims.push(format!("offsetof(struct {structure}, {member}) == {offset}"));
        claims.push(format!("sizeof(((struct {structure} *) 0)->{member}) == {size}"));
    }
    let allocated_here = [
        ("fi_av_attr", size_of::<fi_av_attr>()),
        ("fi_cq_attr", size_of::<fi_cq_attr>()),
        ("fi_cq_data_entry", size_of::<fi_cq_data_entry>()),
        ("fi_eq_attr", size_of::<fi_eq_attr>()),
        ("fi_eq_cm_entry", size_of::<fi_eq_cm_entry>()),
        ("fi_eq_err_entry", size_of::<fi_eq_err_entry>()),
        ("fi_msg", size_of::<fi_msg>()),
        ("fi_context2", size_of::<fi_context2>()),
    ];
    claims.extend(allocated_here.map(|(name, size)| format!("sizeof(struct {name}) == {size}")));
    claims.push(format!("sizeof(struct fi_cq_err_entry) <= {}", size_of::<[fi_cq_err_entry; 2]>()));

    assert!(headers_confirm(&claims, Stdio::inherit()));
    assert!(!headers_confirm(&["FI_MSG == 1".into()], Stdio::null()), "a false claim must be caught");
}
