"""The 15 common distortions of `imagecorruptions` (Michaelis et al., 2019; Hendrycks and Dietterich, 2019).

The constants of each severity are those of `imagecorruptions`.
"""
