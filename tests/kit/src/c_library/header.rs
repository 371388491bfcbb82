//! What a header promises. Declarations are read as text, and the compiler works out every number.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use super::{succeed, text};

/// The ends of the names of macros that change with each release, or are private.
const UNPINNED: [&str; 6] = ["_MAJOR", "_MINOR", "_PATCH", "_SUFFIX", "_VERSION_STRING", "_"];

pub fn facts(header: &str) -> BTreeSet<String> {
    let (mut facts, mut code, mut questions) = (BTreeSet::new(), String::new(), String::new());
    for line in preprocessed(header) {
        match line.strip_prefix("#define ").and_then(|definition| definition.split_once(' ')) {
            Some((name, value)) if value.is_empty() || UNPINNED.iter().any(|end| name.ends_with(end)) => {}
            Some((name, value)) => drop(facts.insert(format!("macro {name} {value}"))),
            None if line.starts_with('#') => {}
            None => code += &format!("{} ", line.replace("__extension__", "")),
        }
    }
    for declaration in declarations(&code) {
        if declaration.contains('{') {
            questions += &questions_about(declaration);
        } else {
            let kind = if declaration.starts_with("typedef") { "" } else { "function " };
            facts.insert(format!("{kind}{}", without_parameter_names(declaration)));
        }
    }
    // Whether nccl.h declares CUDA's stream itself depends on what is installed.
    facts.retain(|fact| !fact.contains("CUstream_st"));
    facts.extend(answers(header, &questions).lines().map(String::from));
    facts
}

/// It finds the headers beside `header` too, as NVIDIA's needs.
fn compiler_for(header: &str) -> Command {
    let mut cc = Command::new("cc");
    cc.args(["-std=c99", "-I"]).arg(Path::new(header).parent().unwrap());
    cc
}

/// The lines that come from `header` and those beside it, and not from the system's.
fn preprocessed(header: &str) -> Vec<String> {
    let folder = Path::new(header).parent().unwrap().to_str().unwrap();
    let all = text(&succeed(compiler_for(header).args(["-E", "-dD", header])).stdout);
    let mut is_ours = false;
    let ours = all.lines().filter(|line| {
        if let Some(place) = line.strip_prefix("# ") {
            is_ours = place.contains(folder);
        }
        is_ours
    });
    ours.map(String::from).collect()
}

fn declarations(code: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let ends = move |character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        character == ';' && depth == 0
    };
    code.split(ends).map(str::trim).filter(|declaration| !declaration.is_empty())
}

fn without_parameter_names(declaration: &str) -> String {
    let spaced = |text: &str| text.replace('*', "* ").split_whitespace().collect::<Vec<_>>().join(" ");
    let Some((head, list)) = declaration.strip_suffix(')').and_then(|open| open.rsplit_once('(')) else {
        return spaced(declaration);
    };
    let types = list.split(',').map(|parameter| match parameter.trim().trim_end_matches(is_in_name) {
        "" => spaced(parameter),
        without_name => spaced(without_name),
    });
    format!("{} ({})", spaced(head), types.collect::<Vec<_>>().join(", "))
}

/// C statements that print the numbers of a `typedef` of an enum or a struct.
fn questions_about(definition: &str) -> String {
    let (head, rest) = definition.split_once('{').unwrap();
    let (body, name) = rest.rsplit_once('}').map(|(body, name)| (body, name.trim())).unwrap();
    let body = flattened(body);
    let members = body.split([',', ';']).filter_map(declared_name);
    let ask = |member| {
        if head.contains("enum") { format!("VALUE({member});") } else { format!("FIELD({name}, {member});") }
    };
    format!("TYPE({name}); {}\n", members.map(ask).collect::<String>())
}

/// The members of an unnamed struct or union are those of the one round it.
fn flattened(body: &str) -> String {
    let Some((before, rest)) = body.rsplit_once('{') else { return body.into() };
    let (inner, after) = rest.split_once('}').unwrap();
    let is_unnamed = after.trim_start().starts_with(';');
    flattened(&format!("{before};{};{after}", if is_unnamed { inner } else { "" }))
}

/// `text` of `char text[8]`, and `one` of `one = 1`.
fn declared_name(member: &str) -> Option<&str> {
    let name = member.split(['[', '=']).next()?.trim().rsplit(|character| !is_in_name(character)).next()?;
    (!["", "struct", "union"].contains(&name)).then_some(name)
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn answers(header: &str, questions: &str) -> String {
    const PREAMBLE: &str = r#"
        #include <stddef.h>
        #include <stdio.h>
        #define TYPE(type) printf("type " #type " size %zu align %zu\n", sizeof(type), __alignof__(type))
        #define VALUE(name) printf("value " #name " %lld\n", (long long)name)
        #define FIELD(type, name) \
            printf("field " #type "." #name " at %zu size %zu\n", offsetof(type, name), sizeof((type *)0)->name)
    "#;
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("ask.c"), folder.path().join("ask"));
    fs::write(&source, format!("{PREAMBLE}\nint main(void) {{\n{questions}}}\n")).unwrap();
    succeed(compiler_for(header).args(["-include", header]).arg(source).arg("-o").arg(&program));
    text(&succeed(&mut Command::new(program)).stdout)
}
