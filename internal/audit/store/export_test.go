package store

const MaxObservations = maxObservations
