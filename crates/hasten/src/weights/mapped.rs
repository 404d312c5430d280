//! Tensors that lie in a mapped file, whose pages count as the process's memory only while they are in use.

use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Weak};

use memmap2::{Advice, Mmap, UncheckedAdvice};

use crate::{DType, Result, Tensor};

/// A range of a file. Its pages are given back when it is dropped.
pub(super) struct Pages {
    pub(super) file: Arc<Mmap>,
    pub(super) span: Range<usize>,
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        &self.file[self.span.clone()]
    }
}

impl Drop for Pages {
    #[expect(unsafe_code, reason = "dropping mapped pages is a system call with no safe form")]
    fn drop(&mut self) {
        // SAFETY: the mapping is of a file and is never written, so a page that is dropped reads the same again.
        let _ =
            unsafe { self.file.unchecked_advise_range(UncheckedAdvice::DontNeed, self.span.start, self.span.len()) };
    }
}

impl Pages {
    /// A tensor over the pages, which must be aligned for the type. With `reads_ahead`, another thread prefetches them.
    #[expect(unsafe_code, reason = "PyTorch is lent the file's own memory")]
    pub(super) fn into_tensor(self, shape: &[usize], dtype: DType, reads_ahead: bool) -> Result<Tensor> {
        static PREFETCHER: LazyLock<Sender<Weak<Pages>>> = LazyLock::new(|| {
            let (sender, wanted) = channel::<Weak<Pages>>();
            // Without the thread, pages are read when they are first touched.
            let _ = std::thread::Builder::new().spawn(|| {
                for pages in wanted {
                    if let Some(pages) = pages.upgrade() {
                        pages.prefetch();
                    }
                }
            });
            sender
        });
        let pages = Arc::new(self);
        if reads_ahead {
            let _ = PREFETCHER.send(Arc::downgrade(&pages));
        }
        // SAFETY: the mapping never moves, and it is read-only.
        unsafe { Tensor::over(pages) }?.reinterpret(dtype)?.reshape(shape)
    }

    fn prefetch(&self) {
        let advise = |advice| self.file.advise_range(advice, self.span.start, self.span.len());
        #[cfg(target_os = "linux")]
        if advise(Advice::PopulateRead).is_ok() {
            return;
        }
        let _ = advise(Advice::WillNeed);
    }
}
