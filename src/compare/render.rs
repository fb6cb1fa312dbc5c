//! Tables of plain text as Markdown, LaTeX and HTML. Every string is escaped on its way out.

use maud::html;

use super::findings::{Strip, View};
use crate::metrics::{COLUMNS, ClassName};
use crate::report::{outline_key, outlines, page};

/// Over the rows' names.
const CORNER: &str = "Network";

pub struct Document {
    pub title: String,
    pub facts: Vec<(&'static str, String)>,
    pub tables: Vec<Table>,
}

pub struct Table {
    pub title: String,
    pub note: String,
    pub headings: Vec<String>,
    pub rows: Vec<(&'static str, Vec<Cell>)>,
}

pub struct Cell {
    pub text: String,
    /// A second line, where the format has them.
    pub below: Option<String>,
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self { text, below: None }
    }
}

impl Table {
    /// The headings and then each row, escaped. `stack` joins a cell's two lines.
    fn lines(&self, escape: fn(&str) -> String, stack: fn(String, String) -> String) -> Vec<Vec<String>> {
        let cell = |Cell { text, below }: &Cell| below.iter().map(|below| escape(below)).fold(escape(text), stack);
        let headings = [CORNER].into_iter().chain(self.headings.iter().map(String::as_str)).map(escape).collect();
        let rows =
            self.rows.iter().map(|(name, cells)| [escape(name)].into_iter().chain(cells.iter().map(cell)).collect());
        [headings].into_iter().chain(rows).collect()
    }

    /// With aligned columns, since this is also what a terminal shows.
    fn to_markdown(&self) -> String {
        let mut lines = self.lines(markdown, |text, below| format!("{text} {below}"));
        let widest = |index: usize| lines.iter().map(|cells| cells[index].chars().count()).max().unwrap_or(0);
        let widths: Vec<usize> = (0..lines[0].len()).map(widest).collect();
        let rule = |(index, &width): (usize, &usize)| "-".repeat(width - 1) + if index == 0 { "-" } else { ":" };
        lines.insert(1, widths.iter().enumerate().map(rule).collect());
        let pad = |(index, cell): (usize, &String)| match index {
            0 => format!("| {cell:<0$} |", widths[index]),
            _ => format!(" {cell:>0$} |", widths[index]),
        };
        let body: String =
            lines.iter().map(|cells| cells.iter().enumerate().map(pad).collect::<String>() + "\n").collect();
        format!("\n## {}\n\n{}\n\n{body}", markdown(&self.title), markdown(&self.note))
    }

    fn to_latex(&self, context: &str) -> String {
        let lines = self
            .lines(latex, |text, below| format!(r"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\{below}\end{{tabular}}"));
        let mut lines: Vec<String> = lines.iter().map(|cells| format!(r"{} \\", cells.join(" & "))).collect();
        lines.insert(1, r"\midrule".into());
        let (caption, columns) =
            (latex(&format!("{context}. {}. {}", self.title, self.note)), "r".repeat(self.headings.len()));
        let body = lines.join("\n");
        format!(
            r"
\begin{{table*}}
\centering
\caption{{{caption}}}
\smallskip
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{l{columns}}}
\toprule
{body}
\bottomrule
\end{{tabular}}}}
\end{{table*}}
"
        )
    }
}

impl Document {
    pub fn to_markdown(&self) -> String {
        let facts: String = self.facts.iter().map(|(name, value)| format!("- {name}: {}\n", markdown(value))).collect();
        let tables: String = self.tables.iter().map(Table::to_markdown).collect();
        format!("# {}\n\n{facts}{tables}", markdown(&self.title))
    }

    /// Floats for a paper to `\input`.
    pub fn to_latex(&self) -> String {
        let facts: String = self.facts.iter().map(|(name, value)| format!("% {name}: {}\n", latex(value))).collect();
        let tables: String = self.tables.iter().map(|table| table.to_latex(&self.title)).collect();
        format!("% Needs \\usepackage{{booktabs,graphicx}}.\n{facts}{tables}")
    }

    pub fn to_html(&self, gallery: &[Strip], classes: &[ClassName]) -> String {
        let body = html! {
            dl { @for (name, value) in &self.facts { dt { (name) } dd { (value) } } }
            @for Table { title, note, headings, rows } in &self.tables {
                h2 { (title) }
                p.faint { (note) }
                .scroll {
                    table {
                        tr { th { (CORNER) } @for heading in headings { th { (heading) } } }
                        @for (name, cells) in rows {
                            tr {
                                th { (name) }
                                @for Cell { text, below } in cells {
                                    td { (text) @if let Some(below) = below { small { (below) } } }
                                }
                            }
                        }
                    }
                }
            }
            h2 { "Predictions" }
            p { (outline_key(classes.iter())) }
            p.faint { "From each network's first seed. Test cases are ranked by their Dice over all the networks." }
            @for Strip { rank, name, views, .. } in gallery {
                p { b { (rank) } " " span.faint { (name) } }
                .strip.scroll {
                    @for View { network, dice, png } in views {
                        figure {
                            (outlines(png, name))
                            figcaption { (network) br; span.faint { "Dice " (COLUMNS[0].show(*dice)) } }
                        }
                    }
                }
            }
        };
        page(&self.title, body)
    }
}

/// For the middle of a line, in CommonMark with GitHub's tables, mathematics and bare links.
fn markdown(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '#' | '$' | '@' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect::<String>().replace("://", r"\://").replace("www.", r"www\.")
}

fn latex(text: &str) -> String {
    let escape = |(at, c): (usize, char)| match c {
        '#' | '$' | '%' | '&' | '_' | '{' | '}' => format!("\\{c}"),
        '\\' => r"\textbackslash{}".into(),
        '~' => r"\textasciitilde{}".into(),
        '^' => r"\textasciicircum{}".into(),
        '`' => r"\textasciigrave{}".into(),
        '<' => r"\textless{}".into(),
        '>' => r"\textgreater{}".into(),
        '|' => r"\textbar{}".into(),
        // The default font has no straight quotation mark, and babel makes the character a command.
        '"' => r"\texttt{\char34}".into(),
        '±' => r"$\pm$".into(),
        // Two hyphens would become a dash.
        '-' if text[at + 1..].starts_with('-') => "-{}".into(),
        '-' if (at == 0 || text[..at].ends_with([' ', '('])) && text[at + 1..].starts_with(char::is_numeric) => {
            "$-$".into()
        }
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.char_indices().map(escape).collect()
}
