mod crds;
mod live;
mod mirror;
