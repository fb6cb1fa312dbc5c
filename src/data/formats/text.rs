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
    // Old Mac programs end lines with a carriage return alone.
    Ok(composed(&if text.contains('\n') { text } else { text.replace('\r', "\n").into() }))
}

/// Lower case, with only letters and digits, so that `Image Path` and `image_path` are one heading.
pub(crate) fn simplified(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// macOS may spell `é` as `e` and an accent. Names are compared in the one-letter form.
pub(crate) fn composed(name: &str) -> String {
    if name.is_ascii() { name.into() } else { name.nfc().collect() }
}

/// A name as text. One that is not UTF-8 has `%` and two hex digits for each byte beyond ASCII, so that different names
/// stay different.
pub(crate) fn text_of(name: &OsStr) -> String {
    let escaped = |&byte: &u8| if byte.is_ascii() { char::from(byte).into() } else { format!("%{byte:02X}") };
    name.to_str().map_or_else(|| name.as_encoded_bytes().iter().map(escaped).collect(), str::to_owned)
}

/// The bytes of a name that [`text_of`] has escaped.
pub(crate) fn unescaped(name: &str) -> Vec<u8> {
    let mut parts = name.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()).filter(|byte| !byte.is_ascii()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend("%".bytes().chain(part.bytes())),
        }
    }
    bytes
}
