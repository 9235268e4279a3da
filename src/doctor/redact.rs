//! Keeping what identifies a user or a card out of a report that is pasted in public.

use std::path::Path;

/// With `~` wherever a path starts with the home folder, which usually holds the user's name.
pub(super) fn without_home(text: &str, home: Option<&Path>) -> String {
    let mut text = text.to_owned();
    // The loader gives paths with their links resolved.
    let resolved = home.and_then(|home| home.canonicalize().ok());
    for home in resolved
        .as_deref()
        .into_iter()
        .chain(home)
        .filter(|home| home.parent().is_some())
    {
        let home = home.to_string_lossy();
        let plain = home.trim_end_matches(std::path::is_separator);
        for home in [plain, &plain.escape_debug().to_string()] {
            let is_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
            for (start, _) in text.clone().rmatch_indices(home) {
                let end = start + home.len();
                if !text[..start].ends_with(is_name) && !text[end..].starts_with(is_name) {
                    text.replace_range(start..end, "~");
                }
            }
        }
    }
    text
}

/// A UUID names one card in the world. Its first group tells the cards of a machine apart.
pub(super) fn with_short_uuids(text: &str) -> String {
    const KEPT: usize = "GPU-01234567".len();
    let is_part = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let shorten = |piece: &str| {
        let word = piece.trim_end_matches(|c| !is_part(c));
        // Older MIG names start with both.
        let kept = if word.starts_with("MIG-GPU-") {
            KEPT + 4
        } else {
            KEPT
        };
        match (word.starts_with("GPU-") || word.starts_with("MIG-")) && word.len() > kept {
            true => format!("{}..{}", &word[..kept], &piece[word.len()..]),
            false => piece.to_owned(),
        }
    };
    text.split_inclusive(|c| !is_part(c)).map(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_home_folder_itself_becomes_a_tilde() {
        let paths = "\"/home/ann/lib:/home/anna:/mnt/home/ann:/home/ann\"";
        let expected = "\"~/lib:/home/anna:/mnt/home/ann:~\"";
        assert_eq!(without_home(paths, Some("/home/ann/".as_ref())), expected);
        assert_eq!(without_home(paths, Some("/".as_ref())), paths);
    }

    #[test]
    fn uuids_keep_their_first_group() {
        let list = "\"GPU-0123abcd-1111-2222,MIG-GPU-0123abcd-1111/1/0,GPU-7\" é";
        assert_eq!(
            with_short_uuids(list),
            "\"GPU-0123abcd..,MIG-GPU-0123abcd../1/0,GPU-7\" é"
        );
    }
}
