//! Parses a crate under every `cfg` at once, and lists the paths that it names.

use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, Macro, UseTree, Visibility};

/// A path in an import, a type, an expression or a macro's tokens.
pub struct Mention {
    /// Relative to `src`.
    pub file: String,
    pub module: Vec<String>,
    /// It starts with `crate` in place of `self` or `super`. A glob ends with `*`, and a macro with `!`.
    pub path: Vec<String>,
}

pub fn parse(file: &Path) -> syn::File {
    let text = fs::read_to_string(file).unwrap_or_else(|cause| panic!("{}: {cause}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|cause| panic!("{}: {cause}", file.display()))
}

/// Those of `src/lib.rs` and of all the modules below it, but for unit tests, which may use the whole library.
pub fn mentions(src: &Path) -> Vec<Mention> {
    let mut found = Vec::new();
    let mut walker = Walker { src, file: "lib.rs".into(), module: Vec::new(), found: &mut found };
    walker.visit_file(&parse(&src.join("lib.rs")));
    found
}

/// Each name that a `use` binds, with the path that it stands for. A glob's name is `*`.
pub fn imports(tree: &UseTree, prefix: &[String]) -> Vec<(String, Vec<String>)> {
    let joined = |last: &dyn ToString| match last.to_string() {
        last if last == "self" && !prefix.is_empty() => prefix.to_vec(),
        last => [prefix, &[last]].concat(),
    };
    let unrenamed = |path: Vec<String>| vec![(path[path.len() - 1].clone(), path)];
    match tree {
        UseTree::Path(path) => imports(&path.tree, &joined(&path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|item| imports(item, prefix)).collect(),
        UseTree::Rename(rename) => vec![(rename.rename.to_string(), joined(&rename.ident))],
        UseTree::Name(name) => unrenamed(joined(&name.ident)),
        UseTree::Glob(_) => unrenamed(joined(&"*")),
    }
}

struct Walker<'a> {
    src: &'a Path,
    file: String,
    module: Vec<String>,
    found: &'a mut Vec<Mention>,
}

impl Walker<'_> {
    fn record(&mut self, mut path: Vec<String>) {
        let relative = path.iter().take_while(|segment| *segment == "self" || *segment == "super").count();
        if relative > 0 {
            let depth = self.module.len() - path.iter().filter(|segment| *segment == "super").count();
            path = [&["crate".into()], &self.module[..depth], &path[relative..]].concat();
        }
        let (file, module) = (self.file.clone(), self.module.clone());
        self.found.push(Mention { file, module, path });
    }

    /// A macro's tokens have no grammar, so this takes every run of `a::b`, and opens `a::{b, c}`.
    fn scan(&mut self, tokens: TokenStream, prefix: &[String]) {
        let (mut path, mut colons) = (prefix.to_vec(), 2);
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(ident) if colons == 2 => path.push(ident.to_string()),
                TokenTree::Group(group) if colons == 2 => {
                    self.scan(group.stream(), &std::mem::take(&mut path))
                }
                other => {
                    self.record_if_qualified(std::mem::replace(&mut path, prefix.to_vec()), prefix);
                    match other {
                        TokenTree::Ident(ident) => path.push(ident.to_string()),
                        TokenTree::Group(group) => self.scan(group.stream(), &[]),
                        TokenTree::Punct(_) | TokenTree::Literal(_) => {}
                    }
                }
            }
            colons = 0;
        }
        self.record_if_qualified(path, prefix);
    }

    /// A lone name is local, or came through an import that has been recorded.
    fn record_if_qualified(&mut self, path: Vec<String>, prefix: &[String]) {
        if path.len() > prefix.len().max(1) {
            self.record(path);
        }
    }
}

impl Visit<'_> for Walker<'_> {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.attrs.iter().any(is_cfg_test) {
            return;
        }
        let mut inner = Walker {
            src: self.src,
            file: self.file.clone(),
            module: [&self.module[..], &[item.ident.to_string()]].concat(),
            found: self.found,
        };
        if item.content.is_some() {
            return visit::visit_item_mod(&mut inner, item);
        }
        let stem = inner.module.join("/");
        inner.file = [format!("{stem}.rs"), format!("{stem}/mod.rs")]
            .into_iter()
            .find(|file| inner.src.join(file).exists())
            .unwrap_or_else(|| panic!("the module {stem} has no file of that name: do not use #[path]"));
        inner.visit_file(&parse(&inner.src.join(&inner.file)));
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        imports(&item.tree, &[]).into_iter().for_each(|(_, path)| self.record(path));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.record_if_qualified(
            path.segments.iter().map(|segment| segment.ident.to_string()).collect(),
            &[],
        );
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &Macro) {
        match call.path.get_ident() {
            Some(name) => self.record(vec![format!("{name}!")]),
            None => self.visit_path(&call.path),
        }
        self.scan(call.tokens.clone(), &[]);
    }

    /// `pub(in crate::runtime)` uses nothing of `runtime`.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
}
