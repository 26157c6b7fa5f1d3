"""What the cards hold, and for whom."""
