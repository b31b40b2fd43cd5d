"""Build the catalogue of a job's work from pieces, whose outputs must all have the same types."""

import contextlib

from videoarray._jobs import outputs
from videoarray._model.pieces import Piece
from videoarray._model.wording import frame_ranges
from videoarray._stores.catalogue import Catalogue
from videoarray._stores.results import SavedWork


def catalogue_of(work: SavedWork) -> Catalogue:
    """The catalogue of what a store holds, without the pieces whose outputs differ from most others."""
    catalogue = Catalogue(work.table, work.schema)
    for piece in outputs.agreeing(work.pieces):
        with contextlib.suppress(ValueError):  # such a piece ended an earlier run with an error
            merge_schema(catalogue, piece)
            catalogue.add(piece)
    for listing in work.listings.values():
        for video in listing.videos:
            catalogue.add_listed(video)
    return catalogue


def merge_schema(catalogue: Catalogue, piece: Piece) -> None:
    """Take a piece's schema into that of the catalogue. It raises ValueError if the two do not fit."""
    try:
        catalogue.schema = outputs.merged(catalogue.schema, piece.schema, piece.load("_number"))
    except ValueError as error:
        if catalogue.pieces:
            error.add_note(f"The others include {frame_ranges(catalogue.pieces[0].load('_number'))}.")
        raise
