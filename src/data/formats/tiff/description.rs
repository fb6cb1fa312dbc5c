//! What ImageJ, OME and tifffile say in a TIFF's ImageDescription about the array that its pages hold.

use anyhow::{Result, ensure};
use serde::Deserialize;

/// The size of the whole array.
#[derive(Clone, Copy)]
pub enum Size {
    Pages(usize),
    Values(usize),
}

impl Size {
    pub fn pages(self, values_of_page: usize) -> usize {
        match self {
            Self::Pages(pages) => pages,
            Self::Values(values) => values / values_of_page,
        }
    }
}

/// Page `p` holds channel `p / stride % count`.
#[derive(Clone, Copy)]
pub struct Channels {
    pub count: usize,
    pub stride: usize,
}

#[derive(Default)]
pub struct Description {
    /// Whether the file's program saves arrays of numbers, and not pictures.
    pub of_array: bool,
    /// Where the file may hold more pages than directories.
    pub values: Option<Size>,
    /// The letter and length of each axis that runs over pages, the fastest first.
    axes: Vec<(char, usize)>,
    /// OME counts the samples of a pixel among the channels.
    ome: bool,
}

impl Description {
    pub fn parse(text: &str, software: &str) -> Self {
        let found = Self::imagej(text).or_else(|| Self::tifffile(text)).or_else(|| Self::ome(text)).unwrap_or_default();
        Self { of_array: found.of_array || software.starts_with("tifffile"), ..found }
    }

    fn imagej(text: &str) -> Option<Self> {
        let number = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<usize>().ok());
        text.starts_with("ImageJ").then(|| Self {
            of_array: true,
            values: number("images=").map(Size::Pages),
            axes: vec![('C', number("channels=").unwrap_or(1))],
            ome: false,
        })
    }

    fn tifffile(text: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Shaped {
            shape: Vec<usize>,
            #[serde(default)]
            axes: String,
            #[serde(default)]
            truncated: bool,
        }
        let Shaped { shape, axes, truncated } = serde_json::from_str(text).ok()?;
        let values = shape.iter().fold(1usize, |values, &side| values.saturating_mul(side));
        let mut axes: Vec<_> = axes.chars().zip(shape).take_while(|&(letter, _)| letter != 'Y').collect();
        axes.reverse();
        Some(Self { of_array: true, values: truncated.then_some(Size::Values(values)), axes, ome: false })
    }

    fn ome(text: &str) -> Option<Self> {
        let document = roxmltree::Document::parse(text).ok()?;
        let pixels = document.descendants().find(|node| node.tag_name().name() == "Pixels")?;
        let axis = |letter: char| Some((letter, pixels.attribute(&*format!("Size{letter}"))?.parse().ok()?));
        let axes = pixels.attribute("DimensionOrder")?.chars().skip(2).map(axis).collect::<Option<_>>()?;
        Some(Self { axes, ome: true, ..Self::default() })
    }

    /// Which of `pages`, whose pixels have this many `samples`, are channels. All other axes count as slices.
    pub fn channels(&self, pages: usize, samples: usize) -> Result<Channels> {
        let none = Channels { count: 1, stride: 1 };
        let Some(at) = self.axes.iter().position(|&(letter, _)| letter == 'C') else { return Ok(none) };
        let product = |axes: &[(char, usize)]| axes.iter().fold(1usize, |all, axis| all.saturating_mul(axis.1));
        let (count, stride) = (self.axes[at].1, product(&self.axes[..at]));
        // The channels are the samples of a pixel.
        if count <= 1 || samples > 1 && count <= samples {
            return Ok(none);
        }
        if self.ome {
            let all = product(&self.axes);
            // Each channel is in a file of its own, and each file describes them all.
            if pages * count == all || pages == 1 {
                return Ok(none);
            }
            ensure!(
                pages == all,
                "it holds several OME images, or a part of one; save each image as a file of its own"
            );
        }
        Ok(if pages.is_multiple_of(count.saturating_mul(stride)) { Channels { count, stride } } else { none })
    }
}
