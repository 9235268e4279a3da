//! Every public item of candle-nn, read from its source, has a twin in `nn`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use syn::{ImplItem, Item, Type, UseTree, Visibility};

use crate::support::{Result, cannot_run};

#[derive(Default)]
struct Api {
    /// Such as `ops::softmax`.
    paths: BTreeSet<String>,
    /// Those that are candle-nn's own, and so bring all that is below them.
    borrowed: BTreeSet<String>,
    /// By a type's name: its methods, variants and traits.
    members: BTreeMap<String, BTreeSet<String>>,
}

impl Api {
    fn of(root: &Path) -> Result<Self> {
        let mut api = Self::default();
        api.read(root, Some(""))?;
        Ok(api)
    }

    /// `module` is `None` inside a private one, whose types may still be re-exported.
    fn read(&mut self, file: &Path, module: Option<&str>) -> Result<()> {
        let is_root = file.ends_with("mod.rs") || file.ends_with("lib.rs");
        let folder = if is_root {
            file.with_file_name("")
        } else {
            file.with_extension("")
        };
        let source = std::fs::read_to_string(file)?;
        let mut items = syn::parse_file(&source)?.items;
        // The methods that macros write. Each is given the name of its type.
        let methods_of = |source: &str| -> String {
            let names = source
                .split("    pub fn ")
                .skip(1)
                .filter_map(|rest| rest.split('(').next());
            names.map(|name| format!("pub fn {name}() {{}}")).collect()
        };
        if source.contains("pair_of!(") {
            let methods = methods_of(&std::fs::read_to_string(file.with_file_name("mod.rs"))?);
            let pair = source
                .rsplit("pub struct ")
                .next()
                .and_then(|rest| rest.split(' ').next());
            items.push(syn::parse_str(&format!(
                "impl {} {{ {methods} }}",
                pair.unwrap()
            ))?);
        }
        for call in source.split("\nconvolution!(").skip(1) {
            let (layer, methods) = (call.split(',').next().unwrap(), methods_of(&source));
            items.push(syn::parse_str(&format!(
                "impl Module for {layer} {{ {methods} }}"
            ))?);
        }
        self.add(&items, &folder, module)
    }

    fn add(&mut self, items: &[Item], folder: &Path, module: Option<&str>) -> Result<()> {
        for item in items {
            let (visibility, name, attributes) = match item {
                Item::Fn(item) => (&item.vis, &item.sig.ident, &item.attrs),
                Item::Struct(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Enum(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Trait(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Type(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Const(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Static(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Mod(item) => (&item.vis, &item.ident, &item.attrs),
                Item::Use(item) if is_public(&item.vis) => {
                    module.inspect(|module| self.add_use(&item.tree, module, false));
                    continue;
                }
                Item::Impl(item) => {
                    self.add_impl(item, items);
                    continue;
                }
                _ => continue,
            };
            let path = module
                .filter(|_| is_public(visibility))
                .map(|module| format!("{module}{name}"));
            self.paths.extend(path.clone());
            let members = self.members.entry(name.to_string()).or_default();
            for derive in attributes
                .iter()
                .filter(|attribute| attribute.path().is_ident("derive"))
            {
                derive.parse_nested_meta(|meta| {
                    members.insert(last_name(&meta.path));
                    Ok(())
                })?;
            }
            match item {
                Item::Enum(item) => members.extend(
                    item.variants
                        .iter()
                        .map(|variant| variant.ident.to_string()),
                ),
                Item::Mod(item) => {
                    let (folder, path) =
                        (folder.join(name.to_string()), path.map(|path| path + "::"));
                    let file = Some(folder.with_extension("rs")).filter(|file| file.exists());
                    match &item.content {
                        Some((_, items)) => self.add(items, &folder, path.as_deref())?,
                        None => {
                            self.read(&file.unwrap_or(folder.join("mod.rs")), path.as_deref())?
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn add_use(&mut self, tree: &UseTree, module: &str, borrowed: bool) {
        let name = match tree {
            UseTree::Path(path) => {
                return self.add_use(&path.tree, module, borrowed || path.ident == "candle_nn");
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use(tree, module, borrowed));
            }
            UseTree::Name(name) => format!("{module}{}", name.ident),
            UseTree::Rename(name) => format!("{module}{}", name.rename),
            UseTree::Glob(_) => module.trim_end_matches(':').into(),
        };
        self.borrowed.extend(borrowed.then(|| name.clone()));
        self.paths.insert(name);
    }

    fn add_impl(&mut self, block: &syn::ItemImpl, siblings: &[Item]) {
        let Type::Path(of) = &*block.self_ty else {
            return;
        };
        let is_private_twin = |item: &Item| matches!(item, Item::Struct(item) if of.path.is_ident(&item.ident) && !is_public(&item.vis));
        if siblings.iter().any(is_private_twin) {
            return;
        }
        let members = self.members.entry(last_name(&of.path)).or_default();
        members.extend(block.trait_.as_ref().map(|(_, path, _)| last_name(path)));
        members.extend(block.items.iter().filter_map(|item| match item {
            ImplItem::Fn(method) if is_public(&method.vis) => Some(method.sig.ident.to_string()),
            _ => None,
        }));
    }

    fn borrows(&self, path: &str) -> bool {
        self.borrowed
            .iter()
            .any(|known| path == known || path.starts_with(&format!("{known}::")))
    }
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn last_name(path: &syn::Path) -> String {
    path.segments.last().unwrap().ident.to_string()
}

/// The description of candle-nn and of our stand-in.
fn packages() -> Result<[serde_json::Value; 2]> {
    let Some(cargo) = std::env::var_os("CARGO") else {
        cannot_run("needs cargo, and the sources");
    };
    let arguments = [
        "metadata",
        "--format-version=1",
        "--locked",
        "--filter-platform=host-tuple",
    ];
    let output = Command::new(cargo).args(arguments).output()?;
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let packages = metadata["packages"].as_array().unwrap();
    let named = |name| {
        packages
            .iter()
            .find(|package| package["name"] == name)
            .unwrap()
            .clone()
    };
    Ok(["candle-nn", "candle-accelerator-nn"].map(named))
}

#[test]
fn nothing_of_candle_nn_is_missing() -> Result<()> {
    let [stock, stand_in] = packages()?;
    let manifest = PathBuf::from(stock["manifest_path"].as_str().unwrap());
    let theirs = Api::of(&manifest.with_file_name("src/lib.rs"))?;
    let ours = Api::of(Path::new("src/nn/mod.rs"))?;
    assert!(
        theirs
            .paths
            .contains("attention::cpu_flash::causal::run_causal_attn_cpu")
    );
    assert!(theirs.members["RmsNorm"].contains("forward_diff"));

    let mut missing = Vec::new();
    for path in theirs.paths.iter().filter(|path| !ours.borrows(path)) {
        let name = path.rsplit("::").next().unwrap();
        missing.extend((!ours.paths.contains(path)).then(|| path.clone()));
        if let Some((wanted, own)) = theirs.members.get(name).zip(ours.members.get(name)) {
            missing.extend(
                wanted
                    .difference(own)
                    .map(|member| format!("{path}::{member}")),
            );
        }
    }
    let features = stock["features"].as_object().unwrap().keys();
    missing.extend(
        features
            .filter(|&name| name != "default" && stand_in["features"].get(name).is_none())
            .cloned(),
    );
    assert_eq!(missing, [""; 0]);
    Ok(())
}
