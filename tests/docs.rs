//! Every block of Rust in the manual is compiled: as a doctest, or as the source that it quotes.

use std::fs;
use std::path::Path;

use anyhow::Result;

const QUOTING: &str = "adding-an-op.md";

/// Each block's language and code, after the text that leads to it.
fn blocks(page: &str) -> Vec<[&str; 3]> {
    let parts: Vec<_> = page.split("```").collect();
    let blocks = parts.as_chunks().0.iter().map(|[text, block]| {
        let (language, code) = block.split_once('\n').unwrap();
        [*text, language, code]
    });
    blocks.collect()
}

#[test]
fn each_page_with_rust_is_a_doctest() -> Result<()> {
    let root = fs::read_to_string("src/lib.rs")?;
    for entry in fs::read_dir("docs")? {
        let path = entry?.path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if !name.ends_with(".md") || name == QUOTING {
            continue;
        }
        for [_, language, _] in blocks(&fs::read_to_string(&path)?) {
            assert!(!language.contains("ignore"), "{name} has an ignored block");
            let is_included = root.contains(&format!("\"../docs/{name}\""));
            assert!(
                is_included || !language.starts_with("rust"),
                "{name} is not in lib.rs"
            );
        }
    }
    Ok(())
}

#[test]
fn the_guide_to_ops_quotes_the_files_that_it_links() -> Result<()> {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let (page, mut source) = (
        fs::read_to_string(Path::new("docs").join(QUOTING))?,
        String::new(),
    );
    for [text, language, code] in blocks(&page) {
        if let Some((_, link)) = text.rsplit_once("](../") {
            source = words(&fs::read_to_string(link.split(')').next().unwrap())?);
        }
        assert!(
            language == "sh" || source.contains(&words(code)),
            "not in its file:\n{code}"
        );
    }
    Ok(())
}
