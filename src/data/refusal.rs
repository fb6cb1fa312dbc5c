//! Errors that name every faulty file at once, so that one run shows all that has to be mended.

use std::fmt::Display;

/// Fails with `heading` and one line for each problem, unless there is none.
pub(crate) fn refuse_all(heading: &str, problems: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    let lines: String = problems.into_iter().map(|problem| format!("\n  {problem:#}")).collect();
    anyhow::ensure!(lines.is_empty(), "{heading}:{lines}");
    Ok(())
}

/// Every value, or one error that names every failure.
pub(crate) fn all_or_refuse<T>(heading: &str, results: Vec<anyhow::Result<T>>) -> anyhow::Result<Vec<T>> {
    refuse_all(heading, results.iter().filter_map(|result| result.as_ref().err()))?;
    results.into_iter().collect()
}

/// Fails with the question, if there is one.
pub(crate) fn ask(question: Option<&str>) -> anyhow::Result<()> {
    question.map_or(Ok(()), |question| anyhow::bail!("{question}"))
}
