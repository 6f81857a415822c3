//! The part of a long list that is shown.

#[derive(Clone, Copy)]
pub struct Window {
    pub offset: usize,
    pub size: usize,
    pub total: usize,
}

impl Window {
    /// Past the end, as when the list has shrunk, it is the last part.
    pub fn new(offset: usize, size: usize, total: usize) -> Self {
        Self { offset: offset.min(total.saturating_sub(1) / size * size), size, total }
    }

    pub fn of<T>(self, all: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        all.into_iter().skip(self.offset).take(self.size)
    }
}
