//! Text files and file names, in whatever encoding and spelling they were saved.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use unicode_normalization::UnicodeNormalization;

/// UTF-8, or UTF-16 with a byte-order mark. Accents come out as they do in the names of cases.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)?;
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!damaged, "it is not Unicode text; save it as UTF-8");
    Ok(composed(&text))
}

/// Lower case, with only letters and digits, so that `Image Path` and `image_path` are one heading.
pub(crate) fn simplified(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// macOS may spell `é` as `e` and an accent. Names are compared in the one-letter form.
pub(crate) fn composed(name: &str) -> String {
    name.nfc().collect()
}

/// A name as text. One that is not UTF-8 has `%` and two hex digits for each byte beyond ASCII, so that different names
/// stay different.
pub(crate) fn text_of(name: &OsStr) -> String {
    let escaped = |&byte: &u8| if byte.is_ascii() { char::from(byte).into() } else { format!("%{byte:02X}") };
    name.to_str().map_or_else(|| name.as_encoded_bytes().iter().map(escaped).collect(), str::to_owned)
}
