"""3x3 convolution by Winograd's minimal filtering, which multiplies up to 4 times less."""
