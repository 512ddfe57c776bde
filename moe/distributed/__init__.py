"""What a split over ranks needs."""
