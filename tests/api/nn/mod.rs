//! `nn` as a drop-in for candle-nn. The ops themselves are in `ops`.

mod caches;
mod costs;
mod flash;
mod images;
mod indices;
mod items;
mod layers;
