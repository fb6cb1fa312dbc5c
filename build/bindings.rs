//! Generates the Rust side of what the kernels share with their launches, so that `cuda/` has the one definition.
//!
//! Each file gives a module of its name. `src/backend/cuda/args.rs` includes them, and has the macros that they use.
//!
//! | In CUDA | In Rust |
//! |---|---|
//! | `EXPORT struct`, up to its first method | A struct with the same fields, which packs itself as C lays it out |
//! | `EXPORT enum` | The numbers of the backend's enum of that name |
//! | `EXPORT constexpr int` | A constant |
//! | The lines of `KERNELS_FOR_TILE` | `TILES`, with the macro's parameters as the fields |

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

pub fn generate(files: &[PathBuf]) -> String {
    let mut modules = BTreeMap::<_, String>::new();
    for path in files {
        let (name, text) = (path.file_stem().unwrap().to_str().unwrap(), fs::read_to_string(path).unwrap());
        let lines: Vec<_> = text.lines().map(|line| before(line, "//")).collect();
        let headers = lines.iter().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix(".cuh\""));
        let module = modules.entry(name).or_default();
        module.extend(headers.filter(|&header| header != name).map(|header| format!("pub use super::{header}::*;\n")));
        module.extend(lines.join("\n").split("EXPORT ").skip(1).map(item));
        module.extend(tiles(&lines));
    }
    let module = |(name, items)| format!("#[allow(unused_imports)]\npub mod {name} {{\nuse super::*;\n{items}}}\n");
    modules.into_iter().map(module).collect()
}

fn before<'a>(text: &'a str, end: &str) -> &'a str {
    text.split(end).next().unwrap().trim()
}

/// The declaration that `text` starts with.
fn item(text: &str) -> String {
    if let Some(constants) = text.strip_prefix("constexpr int ") {
        let constant = |text: &str| format!("pub const {};\n", text.trim().replacen(" =", ": usize =", 1));
        return before(constants, ";").split(',').map(constant).collect();
    }
    let (head, body) = text.split_once('{').unwrap_or((text, ""));
    match head.split_whitespace().collect::<Vec<_>>()[..] {
        ["struct", name] => {
            let is_field = |text: &&str| !["}", "DEVICE", "template"].iter().any(|end| text.starts_with(end));
            let fields: String = body.split(';').map(str::trim).take_while(is_field).map(fields).collect();
            format!("kernel_struct!({name} {{ {fields}}});\n")
        }
        ["enum", name, ":", "int"] => {
            let capitalized = |word: &str| word[..1].to_owned() + &word[1..].to_lowercase();
            let variant = |text: &str| text.trim().split('_').map(capitalized).collect::<String>();
            let numbered = before(body, "}").split(',').enumerate();
            let variants: String = numbered.map(|(number, text)| format!("{} = {number}, ", variant(text))).collect();
            format!("kernel_enum!({name} {{ {variants}}});\n")
        }
        _ => panic!("only a struct, an enum of int or a constexpr int can be exported, and not `{head}`"),
    }
}

/// From a statement such as `const float *x, *y` or `short offsets[4][4]`.
fn fields(statement: &str) -> String {
    let declared = before(statement, ",").rsplit_once([' ', '*']).expect("a field has a type").0;
    let field = |declarator: &str| {
        let mut words = declarator.rsplit([' ', '*']).next().unwrap().split(['[', ']']).filter(|word| !word.is_empty());
        let element = match before(declared, "<") {
            _ if declarator.contains('*') => "Pointer",
            "int" | "unsigned" => "usize",
            "long long" => "u64",
            "short" => "i16",
            "int8_t" => "i8",
            "float" => "f64",
            other => other,
        };
        let name = words.next().unwrap();
        format!("{name}: {}, ", words.rfold(element.to_owned(), |inner, len| format!("[{inner}; {len}]")))
    };
    statement.split(',').map(field).collect()
}

fn tiles(lines: &[&str]) -> Option<String> {
    let lists = |start| lines.iter().filter_map(move |line| Some(before(line.strip_prefix(start)?, ")").split(", ")));
    let names: Vec<_> = lists("#define KERNELS_FOR_TILE(").next()?.collect();
    let fields: String = names.iter().map(|name| format!("pub {name}: usize, ")).collect();
    let rows: String = lists("KERNELS_FOR_TILE(")
        .map(|values| names.iter().zip(values).map(|(name, value)| format!("{name}: {value}, ")).collect::<String>())
        .map(|row| format!("Tile {{ {row}}},\n"))
        .collect();
    Some(format!("#[derive(Clone, Copy)]\npub struct Tile {{ {fields}}}\npub const TILES: &[Tile] = &[\n{rows}];\n"))
}
